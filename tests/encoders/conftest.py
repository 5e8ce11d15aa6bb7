import pytest

from baton import Encoder
from tests.encoders.tiny import FLAN, write_encoder, write_t5


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("scorer"), "BertForSequenceClassification")


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return write_t5(tmp_path_factory.mktemp("t5"), **FLAN)


@pytest.fixture(scope="session")
def alone(bert):
    """One thread, and one input a step: the oracle."""
    with Encoder(bert, num_threads=1, max_batch_size=1) as encoder:
        yield encoder
