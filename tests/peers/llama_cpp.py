"""Runs an installed llama.cpp: its command-line tools, and small programs built against its library."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np


def _run(*command, given=None):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed:\n{done.stderr[-1500:]}")
    return done


class LlamaCpp:
    """`install` is a prefix with bin, include and lib. `scratch` is a folder for the files passed to and fro."""

    def __init__(self, install, scratch):
        self.install, self.scratch = Path(install).resolve(), Path(scratch)

    def tool(self, name, *arguments):
        """Runs one of the `llama-*` programs. The result has its `stdout` and `stderr`."""
        return _run(self.install / "bin" / name, *arguments)

    def quantize(self, source, target, type_name):
        self.tool("llama-quantize", source, target, type_name, 1)

    def tokenize(self, model, text, parse_special=True, add_bos=False):
        """The ids of `text`. With `add_bos` they start with BOS if the model is one that takes it."""
        prompt = self.scratch / "prompt.txt"
        prompt.write_bytes(text.encode())
        options = ["--ids", "--no-escape", "--log-disable"]
        options += [] if parse_special else ["--no-parse-special"]
        options += [] if add_bos else ["--no-bos"]
        return json.loads(self.tool("llama-tokenize", "-m", model, "-f", prompt, *options).stdout)

    def logits(self, model, tokens, mode):
        """float32 [positions, vocabulary], for up to 2048 tokens. `dump_logits.c` describes the modes."""
        ids, logits = self.scratch / "tokens.bin", self.scratch / "logits.bin"
        np.asarray(tokens, np.int32).tofile(ids)
        _run(self._dump_logits, model, ids, logits, mode)
        return np.fromfile(logits, np.float32).reshape(len(tokens), -1)

    def dump(self, model, tokens, target, *cache_types):
        """Writes a dump with sites, by the manual's program."""
        _run(self._dump_sites, model, target, *cache_types, given=str(list(map(int, tokens))))
        return target

    def with_image(self, model, mmproj, text, image):
        """What `dump_image.c` writes, for an image of bytes, [rows, columns, 3]."""
        image.tofile(self.scratch / "pixels")
        _run(self._dump_image, model, mmproj, self.scratch, image.shape[1], image.shape[0], text)
        tokens = np.fromfile(self.scratch / "tokens", np.int32)
        rows = {"embeddings": (tokens < 0).sum(), "logits": (tokens[::-1] < 0).argmax()}
        return tokens, *(np.fromfile(self.scratch / name, np.float32).reshape(rows[name], -1) for name in rows)

    @functools.cached_property
    def _dump_image(self):
        return self._built(Path(__file__).with_name("dump_image.c"))

    @functools.cached_property
    def _dump_logits(self):
        return self._built(Path(__file__).with_name("dump_logits.c"))

    @functools.cached_property
    def _dump_sites(self):
        return self._built(Path(__file__).parents[2] / "examples" / "llama_cpp_dump.c")

    def _built(self, source):
        program, libraries = self.scratch / source.stem, self.install / "lib"
        search = [f"-I{self.install / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        link = ["-Wl,--allow-shlib-undefined", "-lllama", "-lmtmd", "-lggml-base", "-lm"]
        _run("cc", "-O1", source, "-o", program, *search, *link)
        return program
