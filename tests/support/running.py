"""`forward run` as a user starts it, and the examples of a page of the docs."""

import json
import re
import socket
from http.client import HTTPConnection

from tests.support.cluster import ROOT


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


def save(path, config):
    """Replace a file in one step. `config` is text, or a value to write as JSON."""
    draft = path.with_name("draft")
    draft.write_text(config if isinstance(config, str) else json.dumps(config, indent=1))
    return draft.replace(path)


class Running:
    """A process with its config in `folder`. By default its admin server is on a Unix socket."""

    def __init__(self, forward, folder, config, *flags, **options):
        self.file, self.socket = folder / "forward.yaml", folder / "admin"
        self.write(config)
        self.process = forward.start("run", "-f", self.file, *flags, **options)
        self.process.wait_for_log("listening on")

    def write(self, config):
        save(self.file, {"admin": {"listen": "unix:admin"}} | config if isinstance(config, dict) else config)

    def reload(self, config, result="success"):
        """Write the file, and wait until it has been taken, or refused."""
        before = self.status["config"]["reloads"][result]
        self.write(config)
        self.wait_for(lambda status: status["config"]["reloads"][result] > before, f"a reload's {result}")

    def ask(self, path):
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(20)
            connection.sock.connect(str(self.socket))
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    @property
    def status(self):
        return json.loads(self.ask("/status")[1])

    def wait_for(self, condition, what):
        return self.process.wait_for(lambda: condition(self.status), what)

    def forward(self, name):
        return next(each for each in self.status["forwards"] if each["name"] == name)

    def port(self, name):
        return int(self.forward(name)["address"].rpartition(":")[2])

    def metric(self, series):
        """The value of `name{labels}`, with the labels in alphabetical order."""
        return float(re.search(rf"^{re.escape(series)} (\S+)$", self.ask("/metrics")[1], re.M)[1])
