"""`forward inject`, run in this process, and small inputs for it."""

import json
import re

import yaml
from click.testing import CliRunner

from forward.cli.inject import inject as command
from tests.support.chart import load_objects, only

CONFIG = "# The database.\nforwards:\n  - {name: db, listen: 5432, target: {name: db}}\n"


class Inject:
    """Called with a manifest, it returns the output, and keeps the lines of stderr in `warnings`."""

    def __init__(self, folder):
        self._folder = folder
        self.warnings = []

    def __call__(self, manifest, *flags, config=CONFIG, env=None, status=0):
        (self._folder / "forward.yaml").write_text(config)
        arguments = ["-", "-f", self._folder / "forward.yaml", "--image", "forward:1", *flags]
        data = yaml.safe_dump(manifest) if isinstance(manifest, dict) else manifest
        env = {"KUBECONFIG": str(self._folder / "kubeconfig"), "KUBERNETES_SERVICE_HOST": None, **(env or {})}
        result = CliRunner().invoke(command, map(str, arguments), data, env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        self.warnings = result.stderr.splitlines()
        return result.stdout_bytes.decode()


def with_config(keys):
    return f"forwards: [{{name: a, {keys}}}]"


def pod(name="app", **spec):
    spec = {"containers": [{"name": "app", "image": "app"}], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def pod_spec(text, kind="Pod"):
    spec = only(load_objects(text), kind)["spec"]
    return spec["template"]["spec"] if "template" in spec else spec


def json_stream(text):
    """The objects of a stream, in which each starts a line or follows the last at once."""
    return json.loads("[" + re.sub(r"\}\s*\{", "},{", text) + "]")
