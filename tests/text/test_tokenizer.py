import pytest

from jaxref.checkpoint.locate import locate
from jaxref.errors import CheckpointError
from jaxref.text.tokenizer import load_tokenizer, tokenizer_of


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json"])
def test_a_vocabulary_without_a_tokenizer_json_is_refused_by_name(tmp_path, name):
    for file in ("config.json", name):
        (tmp_path / file).write_text("{}")
    message = f"its {name} is not read.*save_pretrained.*--tokenizer"
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        tokenizer_of({}, locate(tmp_path, headers_only=True), ())
