"""Names a file that is not text, so that it is neither scored as text nor blamed on its encoding."""

import re

SIGNATURES = {
    rb"PK\x03\x04": "a zip archive",
    rb"%PDF-": "a PDF file",
    rb"PAR1\x15": "a Parquet file",
    rb"GGUF[\x01-\x03]\x00": "a GGUF model",
    rb".{257}ustar[\x00 ][0 ][0\x00]": "a tar archive",
}
# Text has none of these, or a stray one.
CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1c\x1d\ufffd]")
STRICT_CONTROLS = re.compile("[\x00-\x08]")
MOST_CONTROLS = 0.02


def binary_kind(head: bytes, encoding: str, name: str) -> str | None:
    """What a file that begins with `head` is, such as "a tar archive". None if it may be text."""
    for signature, kind in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    text = head.decode(encoding, "replace")
    # Text in an encoding that was not named has many bytes that do not decode, but no control characters.
    if len(STRICT_CONTROLS.findall(text)) < 2 or len(CONTROLS.findall(text)) <= MOST_CONTROLS * len(text):
        return None
    import puremagic  # reads its tables as it is imported

    try:
        return f"a binary file ({puremagic.magic_string(head, name)[0].name})"
    except (puremagic.PureError, IndexError):
        return "a binary file of an unknown kind"
