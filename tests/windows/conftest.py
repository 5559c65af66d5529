"""The end-to-end fixtures, with `forward` on Windows. The tests and their clients stay on Linux."""

import os

import pytest

from tests.e2e.conftest import *  # noqa: F403
from tests.e2e.conftest import _own_cluster  # noqa: F401
from tests.support.cluster import ROOT


@pytest.fixture(scope="session", autouse=True)
def _on_windows():
    if "WINEPREFIX" not in os.environ:
        pytest.fail("this needs Wine: use `make windows`", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.process.FORWARD", ROOT / "tests/windows/forward")
        yield
