"""Tiny models with a tokenizer, and the commands run in this process."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxref.cli import app, main
from jaxref_training.cli import app as bake_app, main as bake_main
from tests.oracle import Oracle

DATA = Path(__file__).parents[1] / "data"
CONFORMANCE = DATA / "conformance"
BOS, EOS = 1, 2
# All the windows of these tests pad to one length, and so share their compiled programs.
WINDOW = 40
TEXT = (
    "The harbour lights went out one by one, and the café on the quay put up its chairs.\n"
    "Nobody counted the boats.\nBy morning there were two more than the night before, both blue.\n"
)
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def byte_tokenizer(bos=False):
    """Each byte is the token of its own value, but for 1 and 2, which are <s> and </s>."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    spelling = {byte: chr(byte) for byte in shown} | {byte: chr(256 + index) for index, byte in enumerate(hidden)}
    spelling |= {BOS: "<s>", EOS: "</s>"}
    tokenizer = Tokenizer(models.BPE({text: byte for byte, text in spelling.items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def with_tokenizer(folder, case="llama", bos=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(CONFORMANCE / case / name, folder)
    byte_tokenizer(bos).save(str(folder / "tokenizer.json"))
    return folder


def with_template(folder, source=TEMPLATE):
    (folder / "chat_template.jinja").write_text(source)
    return folder


def tekken(words, kept):
    """With 30 special tokens, a token for each byte, and the first `kept` of the words."""
    tokens = [bytes([byte]) for byte in range(256)] + words
    return {
        "config": {"pattern": r"\p{L}+|\P{L}", "default_vocab_size": 286 + kept, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(tokens)],
    }


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@dataclass
class Finished:
    status: int
    out: str
    err: str


def run(*arguments, stdin=b""):
    """`jaxref ARGUMENTS`, leaving this process's handlers and JAX's settings as they were. "bake" is `jaxref-bake`."""
    start, arguments = (bake_main, arguments[1:]) if arguments[0] == "bake" else (main, arguments)
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="", write_through=True) for _ in range(2))
    given = io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)))
    with (
        mock.patch.multiple(sys, argv=["jaxref", *map(str, arguments)], stdin=given, stdout=out, stderr=err),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=os.devnull),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        least = "jax_persistent_cache_min_compile_time_secs"
        stack.callback(jax.config.update, least, jax.config.values[least])
        try:
            start()
        except SystemExit as end:
            return Finished(end.code or 0, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
    raise AssertionError("the command did not exit")


def result(*arguments, stdin=b""):
    done = run(*arguments, "--json", stdin=stdin)
    assert (done.status, done.err) == (0, "")
    return json.loads(done.out)


def refusal(*arguments, stdin=b""):
    """The one line that a command prints as it exits with 2."""
    done = run(*arguments, stdin=stdin)
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith(("jaxref: error: ", "jaxref-bake: error: ")) and done.err.count("\n") == 1
    assert flags_in(done.err) <= flags_of(arguments[0])
    return done.err


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z]", text))


@functools.cache
def flags_of(name):
    command = typer.main.get_command(bake_app) if name == "bake" else typer.main.get_command(app).commands[name]
    return {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}


def oracle_logits(tokens, folder=CONFORMANCE / "llama"):
    oracle = Oracle.load(folder)
    return np.array([oracle.step(int(token)) for token in tokens])


def oracle_losses(tokens, folder=CONFORMANCE / "llama"):
    """-log p of each token after the first."""
    tokens = list(tokens)
    return -log_softmax(oracle_logits(tokens[:-1], folder))[np.arange(len(tokens) - 1), tokens[1:]]


def in_windows(tokens, length=WINDOW):
    return [tokens[start : start + length] for start in range(0, len(tokens), length)]


def oracle_nll(tokens, folder=CONFORMANCE / "llama"):
    return np.concatenate([oracle_losses(window, folder) for window in in_windows(tokens)]).mean()
