import pytest

from tests.cli.mock_servers import WORDS
from tests.evaluation.fixtures import model, model_with_bos, python, text  # noqa: F401


@pytest.fixture
def words(tmp_path):
    (tmp_path / "words.txt").write_text(WORDS)
    return tmp_path / "words.txt"
