"""The columns that a record's kind leaves unread. Each is metadata, or repeats what was read, or is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxref.corpus.columns import MASKS, USUAL_NAMES, Columns, filled, folded
from jaxref.corpus.messages import parsed
from jaxref.corpus.records import listed_numbers, plain

# What another kind of record would read. The user sets these aside by naming the columns to read.
RIVALS = {name for part, names in USUAL_NAMES.items() if part not in ("id", "ids", "label") for name in names}
RIVALS -= {"attention_mask", *MASKS}
CONTEXTS = {"context", "passage", "options"}
# What belongs to a prompt, whichever column holds that.
OF_PROMPTS = {"system", "system_prompt", "history", "tools", "functions", "documents", "chat_template_kwargs"}
OF_PROMPTS |= {"image", "images", "audio", "audios", "video", "videos"}
WEIGHTS = {"weight", "sample_weight", "loss_weight"}
OTHER_LABELS = {"labels", "gold", "target", "answer_index", "answer_idx", "correct_answer"}


def objection(values: Mapping[str, Any], kind: str, parts: Mapping[str, str], chosen: Columns) -> str | None:
    """Why the record cannot be read as this kind, if it cannot."""
    named = chosen.named.keys() - {"id", "label"}
    sequence = parts.get("ids") or parts.get("text")
    tokens = listed_numbers(values[sequence]) if sequence and (kind == "ids" or chosen.text) else None
    for column in filled(values):
        if column in parts.values():
            continue
        name, value = folded(column), plain(values[column])
        if tokens is not None and _bears_on_tokens(name, listed_numbers(value), len(tokens)):
            return f"it has {column!r}, which may change how its tokens are scored, and is not read: remove it"
        if chosen.text:
            continue
        if name in WEIGHTS and value == value and parsed(value) != 1:
            return f"it has {column!r}, and records cannot be weighted: remove the column, or the records of weight 0"
        if kind == "choices" and "label" not in parts and name in OTHER_LABELS:
            return f"it has {column!r} beside its choices: if that is the label, rename it 'label'"
        if kind == "ids":
            continue  # any text is what they were made from
        of_prompt = name in OF_PROMPTS and kind != "text"
        is_rival = not named and (name in RIVALS or (name in CONTEXTS and kind != "text"))
        if (of_prompt or is_rival) and not _repeats(value, [values[parts[p]] for p in parts if p != "id"], kind):
            if of_prompt:
                place = (
                    "rename it 'system'" if name == "system_prompt" and kind != "prompt" else "write it in the prompt"
                )
                return f"it has {column!r}, which a record of the kind {kind!r} does not read: {place}, or remove it"
            both = "a text and a prompt or answer" if kind == "text" or name == "text" else "kinds of record"
            return (
                f"it has both {both}, in {column!r} and {next(iter(parts.values()))!r}: "
                "choose with --field, --messages-field, or --prompt-field and --answer-field"
            )
    return None


def _bears_on_tokens(name: str, numbers: list[Any] | None, length: int) -> bool:
    """As a mask of another name does, or what marks the sequences that were packed into one."""
    if numbers is None or name in ("special_tokens_mask", "word_ids", "input_ids"):
        return False
    if name == "seq_lengths":
        return len(numbers) > 1
    harmless = {"position_ids": [*range(length)], "token_type_ids": [0] * length}
    return len(numbers) == length and numbers != harmless.get(name)


def _repeats(value: Any, read: list[Any], kind: str) -> bool:
    """Whether it is a piece of what is read, or all of that written out, as the `text` of Alpaca's records is."""
    own, others = list(_words(value)), list(_words(read))
    if kind == "text" or not own:
        return own == others or value != value or (isinstance(value, list | dict) and not value) or value == "[]"
    is_piece = all(any(each in other for other in others) for each in own)
    return is_piece or (bool(others) and all(any(other in each for each in own) for other in others))


def _words(value: Any) -> Iterator[str]:
    value = parsed(value) if isinstance(value, str) and value.startswith(("[", "{")) else plain(value)
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type", "weight")]
    if isinstance(value, list):
        yield from (words for each in value for words in _words(each))
    elif isinstance(value, str | int) and (words := str(value).strip()):
        yield words
