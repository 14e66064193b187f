"""A tokenizer with a token for each byte, as the files that transformers and llama.cpp's converter read."""

import struct

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, processors

from jaxref.architectures.vision import TOWERS
from jaxref.loading.tokenizer_files import Vocabulary, files_of
from jaxref.loading.twin_tower import marks_of

# llama.cpp looks for each of these in a model named Phi-3.
SPECIAL = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<|endoftext|>"}
SPACE = "▁"  # as SentencePiece writes it
SIZE = 320  # kernels want a multiple of 64


def byte_vocabulary() -> Vocabulary:
    """A byte's id is its value, except that one space and two have tokens of their own."""
    pieces = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    pieces |= dict.fromkeys(SPECIAL.values(), TokenType.CONTROL) | {SPECIAL["unk"]: TokenType.UNKNOWN}
    pieces |= dict.fromkeys((SPACE, 2 * SPACE), TokenType.NORMAL)  # llama.cpp refuses a Gemma 4 that has no merge
    marks = list(dict.fromkeys(text for family in TOWERS.values() for text in marks_of(family).values()))
    pieces |= dict.fromkeys(marks, TokenType.CONTROL)
    pieces |= {f"<unused{number}>": TokenType.UNUSED for number in range(SIZE - len(pieces))}
    ids, bos = {piece: token for token, piece in enumerate(pieces)}, SPECIAL["bos"]

    backend = tokenizers.Tokenizer(models.BPE(ids, [(SPACE, SPACE)], unk_token=SPECIAL["unk"], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos} $B", [(bos, ids[bos])])
    backend.add_special_tokens([*SPECIAL.values(), *marks])
    settings = {f"{name}_token": text for name, text in SPECIAL.items()}
    files = files_of(backend, settings | {"add_bos_token": True, "add_prefix_space": False}, {})
    files["tokenizer.model"] = _sentencepiece_model(pieces)
    return Vocabulary(SIZE, {f"{name}_token_id": ids[SPECIAL[name]] for name in ("bos", "eos", "pad")}, files)


def _sentencepiece_model(pieces: dict[str, TokenType]) -> bytes:
    """The protocol buffer of sentencepiece_model.proto, whose types of piece GGUF shares. No field has 128 bytes."""

    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    no_score, bpe_with_byte_fallback, no_dummy_prefix = (
        b"\x15" + struct.pack("<f", 0),
        b"\x18\2\x98\2\1",
        b"\x18\0\x20\0",
    )
    listed = (field(1, field(1, text.encode()) + no_score + bytes([0x18, kind])) for text, kind in pieces.items())
    return b"".join(listed) + field(2, bpe_with_byte_fallback) + field(3, no_dummy_prefix)
