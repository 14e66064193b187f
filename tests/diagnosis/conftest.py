import pytest

from tests.diagnosis.engines import float32_dump
from tests.tiny import model_of


@pytest.fixture
def llama():
    return model_of("llama")


@pytest.fixture
def clean(llama):
    return float32_dump(llama)
