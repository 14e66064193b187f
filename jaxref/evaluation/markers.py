"""The tokens that a model calls its BOS and its EOS, whether or not its tokenizer adds them."""

from jaxref.checkpoint.files import read_json
from jaxref.subject import Subject


def named_token(subject: Subject, name: str) -> int | None:
    """`name` is "bos" or "eos". The tokenizer's own settings come before the model's."""
    location, settings = subject.checkpoint.location, subject.checkpoint.settings
    if location.is_gguf:
        token = settings.get(f"tokenizer.ggml.{name}_token_id")
    elif (file := location.folder.find("tokenizer_config.json")) and f"{name}_token" in (config := read_json(file)):
        text = config[f"{name}_token"]
        text = text.get("content") if isinstance(text, dict) else text
        token = subject.tokenizer.backend.token_to_id(text) if isinstance(text, str) else None
    else:
        token = (settings.get("text_config") or settings).get(f"{name}_token_id")
    token = token[0] if isinstance(token, list) and token else token
    return token if isinstance(token, int) else None
