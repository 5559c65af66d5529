import pytest

from tests.support.inject import Inject


@pytest.fixture
def inject(tmp_path):
    return Inject(tmp_path)
