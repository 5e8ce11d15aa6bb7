import pytest

from tests.speculation.drafters import DEEP, write_drafters
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("deep"), **DEEP)


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    return write_drafters(tmp_path_factory.mktemp("drafters"))
