"""kuberc, kubectl's file of preferences: its policy says which credential plugins may run."""

import os
import re
from contextlib import suppress

from forward.credentials.entry import Entry
from forward.model.errors import ConfigError, CredentialsError
from forward.system.files import kube_file
from forward.system.processes import find_program
from forward.text.files import read_text

_POLICY, _ALLOWLIST = "credentialPluginPolicy", "credentialPluginAllowlist"


def permitted(command: str) -> str:
    """Return the program to run for a plugin's `command`, or raise if the policy forbids it. Blocks."""
    preferences = _read_preferences()
    policy = preferences.text(_POLICY) or "AllowAll"
    if policy not in ("AllowAll", "DenyAll", "Allowlist"):
        raise preferences.error(f"{_POLICY} is one of AllowAll, DenyAll and Allowlist")
    allowed = [each.text("command") or each.text("name") for each in preferences.children(_ALLOWLIST)]
    if (policy == "Allowlist") != bool(allowed) or not all(allowed):
        raise preferences.error(f"the policy Allowlist, and no other, takes a {_ALLOWLIST} of commands")
    if policy == "AllowAll":
        return command
    program = _locate(command)
    if program in map(_locate, allowed):
        return program
    cure = f"add it to {_ALLOWLIST}" if allowed else f"its {_POLICY} is DenyAll"
    raise CredentialsError(f"{preferences.where} does not let the credential plugin {command} run: {cure}")


def _locate(command: str) -> str:
    found = command
    with suppress(FileNotFoundError):
        found = find_program(command)
    return os.path.abspath(found) if os.sep in found else found


def _read_preferences() -> Entry:
    from forward.text.yaml import load_like_kubectl

    named = os.environ.get("KUBERC")
    path = named or kube_file("kuberc")
    is_off = named == "off" or os.environ.get("KUBECTL_KUBERC", "").lower() == "false"
    if not is_off and (named or os.path.exists(path)):
        text, lines = read_text(path), 0
        # The file may hold one document for each version of kubectl. We parse only those that mention a
        # policy, so that an error in any other does not stop us.
        for part in re.split(r"^(?=---)", text, flags=re.MULTILINE):
            if re.search(rf"^(?![ \t]*#).*({_POLICY}|{_ALLOWLIST})", part, re.MULTILINE):
                document = load_like_kubectl("\n" * lines + part, path)
                if not isinstance(document, dict):
                    raise ConfigError(f"{path} is not a kuberc, which is a map of kind Preference")
                if _POLICY in document or _ALLOWLIST in document:
                    return Entry(document, path)
            lines += part.count("\n")
    return Entry({}, path)
