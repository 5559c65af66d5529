"""The package works once installed, far from the checkout."""

import os
import shutil
import sys

import pytest

from forward import __version__
from tests.support.clients import fetch
from tests.support.cluster import ROOT, run, uv


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that changes count before they are committed."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot"]):
        run(*git, *command)
    return folder


def from_wheel(repository, folder):
    uv("build", "--out-dir", folder, repository)  # by way of the sdist
    return next(folder.glob("*.whl"))


def from_git_url(repository, _):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git_url])
def test_installed_package_forwards_as_a_kubectl_plugin(source, repository, tmp_path, spawn):
    venv = tmp_path / "venv"
    uv("venv", "--python", sys.executable, venv)
    requirement = source(repository, tmp_path)
    uv("pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt", requirement)

    package = next(venv.glob("lib/*/site-packages/forward"))
    assert (package / "py.typed").exists()
    assert "tcp" in run(venv / "bin/forward", "--help", cwd=tmp_path)
    env = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": None}
    process = spawn(
        "kubectl", "forward", "http", "service", "-l", "role=frontend", ":80", env=env, cwd=tmp_path
    )
    assert fetch(process.wait_for_ports().port).text.startswith("web-")


def test_a_vendored_copy_needs_no_metadata(tmp_path, spawn):
    vendor = tmp_path / "_vendor"
    shutil.copytree(ROOT / "forward", vendor / "forward")
    pins = ("--constraint", ROOT / "constraints.txt", "--requirement", ROOT / "pyproject.toml")
    uv("venv", "--python", sys.executable, venv := tmp_path / "venv")
    uv("pip", "install", "--python", venv, *pins)
    # Only the program itself knows of the folder, so a child process has to be told.
    program = (
        "import sys; sys.path.append('_vendor'); import forward, urllib.request\n"
        "with forward.sync.connect() as cluster:\n"
        "    local = cluster.forward_http(forward.Target.service('web', port=80), process=True)\n"
        "    print(urllib.request.urlopen(local.url).read().decode())"
    )
    python = venv / "bin/python"
    assert run(python, "-c", program, cwd=tmp_path).startswith("web-")
    assert __version__ in run(python, "-m", "forward", "--version", cwd=vendor)
    process = spawn(python, "-m", "forward", "tcp", "svc/web", ":80", cwd=vendor)
    assert fetch(process.wait_for_ports().port).text.startswith("web-")
