"""Names a file that is not text, so that it is neither scored as text nor blamed on its encoding."""

import unicodedata

from jaxref.errors import InputError

EXAMINED, MOST_STRAY = 512, 4  # of its first characters, text has this few that stand for nothing
USUAL_CONTROLS = "\t\n\v\f\r\x1b\x85"


def require_text(head: bytes, opening: str, name: str) -> None:
    """`opening` is `head` decoded. A signature alone would not do: prose may begin as a bitmap does, with "BM"."""
    stray = sum(unicodedata.category(each) in ("Cc", "Cn") for each in opening[:EXAMINED] if each not in USUAL_CONTROLS)
    if b"\0" in head[:2]:  # it was taken for UTF-16 or UTF-32, as raw numbers are too
        stray += opening.count("\ufffd", 0, EXAMINED)
    if stray <= MOST_STRAY and not opening.startswith("%PDF-"):  # a PDF may be all ASCII
        return
    import puremagic  # reads its tables as it is imported

    try:
        kinds = [f" ({match.name})" for match in puremagic.magic_string(head, name) if match.byte_match]
    except puremagic.PureError:
        kinds = []
    raise InputError(
        f"{name} is a binary file{''.join(kinds[:1])}, not text. Unpack an archive, save token ids as .npy, "
        "or if it is text, name its encoding with --encoding"
    )
