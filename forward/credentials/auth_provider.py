"""The `oidc` and `gcp` auth-providers, which came before exec plugins.

The `kubernetes` package renews their tokens. We run that package in a child process, because its renewal has
no timeout, and because importing it takes memory that would never be freed.
"""

import base64
import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field

from forward.credentials.command import Commands
from forward.credentials.entry import Entry
from forward.credentials.exec_plugin import Issued, parse_time
from forward.credentials.kuberc import permitted
from forward.model.errors import CredentialsError
from forward.system.processes import python_command

log = logging.getLogger(__name__)

REQUEST_VARIABLE = "FORWARD_AUTH_PROVIDER"

_TOKEN_KEYS = {"oidc": "id-token", "gcp": "access-token"}
_LEAST_LIFE = 10


@dataclass
class AuthProvider:
    name: str
    config: dict[str, str] = field(repr=False)
    file: str | None
    _renewed: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    _used: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"the auth-provider {self.name}"

    @classmethod
    def parse(cls, entry: Entry) -> "AuthProvider":
        name, config = entry.text("name"), entry.child("config")
        if name not in _TOKEN_KEYS:
            raise entry.error(f"the auth-provider {name!r} is not supported; use its exec plugin instead")
        values = {str(key): config.text(key) for key in config.values if config.has(key)}
        if config.has("idp-certificate-authority"):
            values["idp-certificate-authority"] = config.path("idp-certificate-authority")
        return cls(name, values, entry.file)

    def issue(self, commands: Commands) -> Issued:
        """Return a token, or raise `CredentialsError`.

        The first call returns the kubeconfig's stored token, unless it is about to expire. Later calls renew
        the token, if the config allows for that.
        """
        old = self.config | self._renewed
        stored, used, self._used = self._read(old), self._used, True
        can_renew = self.name != "oidc" or {"refresh-token", "idp-issuer-url", "client-id"} <= old.keys()
        if stored.token and stored.expiry > time.time() + _LEAST_LIFE and not (used and can_renew):
            return stored
        if not can_renew:
            raise CredentialsError(
                f"{self} has no valid id-token, and no way to renew it", cure="log in again"
            )
        if "cmd-path" in old:  # cmd-path runs a command, so kuberc's policy on plugins applies
            old["cmd-path"] = permitted(old["cmd-path"])
        request = {REQUEST_VARIABLE: json.dumps({"name": self.name, "config": old})}
        try:
            argv = python_command("forward.credentials.provider_process", f"renewing the token of {self}")
            output = commands.run(str(self), argv, request)
        except OSError as error:
            raise CredentialsError(f"cannot run {self}: {str(error.strerror).lower()}") from None
        self._renewed = json.loads(output)
        if self._renewed.get("refresh-token", old.get("refresh-token")) != old.get("refresh-token"):
            self._save(old["refresh-token"], self._renewed["refresh-token"])
        return self._read(self._renewed)

    def _read(self, config: dict[str, str]) -> Issued:
        token = config.get(_TOKEN_KEYS[self.name], "")
        with suppress(ValueError, LookupError, TypeError):
            if self.name == "gcp":
                return Issued(token, expiry=parse_time(config["expiry"]))
            claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
            return Issued(token, expiry=float(claims["exp"]))
        return Issued(token, expiry=math.inf)

    def _save(self, spent: str, fresh: str) -> None:
        """Write a new refresh token into the kubeconfig, in place of the `spent` token.

        The issuer may no longer accept the spent token, so kubectl would otherwise be logged out. A failure
        to write is only logged.
        """
        if self.file is None or not os.path.isfile(self.file):
            return
        try:
            if _replace_in_file(os.path.realpath(self.file), spent, fresh):
                self.config["refresh-token"] = fresh
        except OSError as error:
            log.warning("cannot save the new refresh token in %s: %s", self.file, error.strerror)


def _replace_in_file(path: str, old: str, new: str) -> bool:
    with open(path, "rb") as file:
        data = file.read()
    value = rb"(refresh-token[\"']?\s*:\s*)([\"']?)" + re.escape(old.encode()) + rb"\2(?=[\s,}]|$)"
    data, count = re.subn(value, lambda match: match[1] + json.dumps(new).encode(), data)
    if not count:
        return False
    descriptor, scratch = tempfile.mkstemp(dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        shutil.copymode(path, scratch)
        os.replace(scratch, path)
    except OSError:
        os.unlink(scratch)
        raise
    return True
