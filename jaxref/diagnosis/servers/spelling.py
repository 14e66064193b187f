"""From the name that a reply gives a token, to its id."""

import functools
import re
from collections.abc import Callable

from jaxref.errors import InputError
from jaxref.text.tokenizer import Tokenizer

# transformers may take away the space before these as it decodes.
TIDIED = re.compile(r" (?=[.?!,]|n't|'[ms]|'[vr]e)")


class Spelling:
    """A token may be named by its text. That is no name where two tokens can have it, and the token is then unknown."""

    def __init__(self, tokenizer: Callable[[], Tokenizer | None]) -> None:
        self._tokenizer, self._ambiguous = tokenizer, set[int]()

    def excused(self) -> frozenset[int]:
        """Tokens that a sound list may lack: special ones, which servers ban, and those whose text is no name."""
        tokenizer = self._tokenizer()
        added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        return frozenset({token for token, each in added.items() if each.special} | self._ambiguous)

    def id_of(self, name: str) -> int | None:
        if found := re.fullmatch(r"token_id:([0-9]{1,9})", name):
            return int(found[1])
        return self._ids.get(name)

    @functools.cached_property
    def _ids(self) -> dict[str, int | None]:
        if (tokenizer := self._tokenizer()) is None:
            raise InputError("the reply names tokens by their text, and the model has no tokenizer: give --tokenizer")
        tokens, before = sorted(tokenizer.backend.get_vocab().values()), tokenizer.encode("a").tolist()
        decode = functools.partial(tokenizer.backend.decode_batch, skip_special_tokens=False)
        # Some tokenizers drop a word's space at the start of a text, and servers differ in whether they let them.
        alone, following = decode([[token] for token in tokens]), decode([[*before, token] for token in tokens])
        start, ids = tokenizer.decode(before), dict[str, int | None]()
        texts = [
            {own, TIDIED.sub("", own), longer.removeprefix(start)} for own, longer in zip(alone, following, strict=True)
        ]
        for token, own in zip(tokens, texts, strict=True):
            for text in own:
                ids[text] = None if text in ids or not text or "\ufffd" in text else token
        self._ambiguous = {token for token, own in zip(tokens, texts, strict=True) if None in map(ids.get, own)}
        return ids
