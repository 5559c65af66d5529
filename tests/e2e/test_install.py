"""The package works once installed, far from the checkout."""

import os
import shutil
import sys

import pytest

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
