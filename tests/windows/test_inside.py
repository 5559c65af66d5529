"""Runs the tests in inside/, which themselves need to be on Windows."""

import pytest

from tests.support.cluster import ROOT, run

KEYS = {
    "rsa": "genrsa -traditional 2048",
    "ec": "ecparam -genkey -noout -name prime256v1",
    "pkcs8": "genpkey -algorithm ed25519",
}


@pytest.mark.parametrize("name", ["library", "system"])
def test_inside_windows(spawn, tmp_path, name):
    for kind, command in KEYS.items():  # trustme cannot be imported under this Wine
        (key := tmp_path / f"{kind}.key").write_text(run("openssl", *command.split()))
        run("openssl", "req", "-x509", "-key", key, "-subj", "/CN=it", "-out", tmp_path / f"{kind}.crt")
    flags = (
        "-q",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        "-o",
        "addopts=",
        "-W",
        "ignore::pytest.PytestConfigWarning",
    )
    pytest_ = (ROOT / "tests/windows/wine", "python", "-m", "pytest", *flags)
    process = spawn(*pytest_, f"tests/windows/inside/{name}_tests.py", env={"KEYS": tmp_path}, cwd=ROOT)
    assert process.wait(240) == 0
