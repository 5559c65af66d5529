"""A program that PyInstaller has frozen, with no flags, works. `make matrix` runs this."""

import sys

import pytest

from tests.e2e.conftest import spawn  # noqa: F401
from tests.support.clients import fetch
from tests.support.cluster import ROOT, run, uv
from tests.support.temporary import place_for_relays


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    uv("venv", "--python", sys.executable, venv := folder / "venv")
    uv("pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt", ROOT, "pyinstaller")
    run(venv / "bin/pyinstaller", ROOT / "tests/frozen/tool.py", cwd=folder, timeout=900)
    return folder / "dist/tool/tool"


pytestmark = pytest.mark.timeout(1200)


def test_the_library_forwards(tool):
    assert run(tool).startswith("web-")


def test_the_commands_forward_through_a_temporary_relay(tool, spawn):  # noqa: F811
    with place_for_relays() as place:
        process = spawn(tool, "http", "web.default.svc", ":80", "--transport", "relay", *place.flags)
        assert fetch(process.wait_for_ports(deadline=90).port).text.startswith("web-")
        assert process.stop() == 0
