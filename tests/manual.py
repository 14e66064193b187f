"""Finds the examples in the manual's pages, and runs them on a tiny model in place of the released one.

The blocks of a page run in order, in one folder and one namespace. A block after the line `<!-- not run: REASON -->`
is only parsed.
"""

import ast
import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import gguf
import jax

from jaxref_training.settings import BakeSettings
from tests.checkpoint.tiny import LLAMA_GGUF, altered_gguf
from tests.evaluation import tiny
from tests.vocabularies import metadata

ROOT = Path(__file__).parent.parent
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
RELEASED = "HuggingFaceTB/SmolLM2-135M-Instruct"
FENCE = re.compile(r"^(?: *<!-- not run: ([^\n]+) -->\s*\n)?( *)```(\w*)[^\n]*\n(.*?)^\2```", re.DOTALL | re.MULTILINE)
PEERS = re.compile(r"^\s*(import|from) (torch|transformers|datasets|peft|mlx|lm_eval|\S+\.(lm_eval|torch))\b", re.M)
# A test must not install anything, nor reach a host or a port that it does not own.
REACHES_OUT = re.compile(r"(^|[\s|;&(])(pip|make|git|curl|wget|micromamba|--server|--coordinator)[\s=]|https?://")
ASSIGNMENT = re.compile(r"(export )?\w+=(\"[^\"]*\"|'[^']*'|\S*)\s*(#.*)?")
# The most that a bake in an example gets. Its hundreds of steps would all run one program.
SHORT_BAKE = {"mask_steps": 2, "polish_steps": 2, "heal_steps": 2, "prune_tokens": 512}


@dataclasses.dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str
    not_run: str | None

    def compiled(self):
        """A traceback gives the line in the page."""
        return compile("\n" * self.line + self.code, str(ROOT / self.page), "exec")

    def commands(self):
        """A command ends at the first line where the shell finds it whole."""
        pending = ""
        for line in self.code.replace("\\\n", "").splitlines():
            pending += line + "\n"
            parsed = subprocess.run(["bash", "-n"], input=pending, capture_output=True, text=True)
            if not (parsed.returncode or parsed.stderr):
                if pending.strip() and not pending.lstrip().startswith("#"):
                    yield pending.strip()
                pending = ""
        assert not pending, f"{self.page}:{self.line}: the shell cannot parse {pending!r}"

    def defines_and_uses(self):
        """Names, and files: a block may write any file that it names."""
        files = set(re.findall(r"[\w/-]+\.(?:npz|npy|safetensors|jsonl?|gguf)\b", self.code))
        if self.language != "python":
            return files, files
        nodes = list(ast.walk(ast.parse(self.code)))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        bound |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
        bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        return files | bound, files | ({node.id for node in names} - bound)


def blocks(page):
    text = (ROOT / page).read_text("utf-8")
    return [
        Block(page, text.count("\n", 0, found.start(4)), found[3], textwrap.dedent(found[4]), found[1])
        for found in FENCE.finditer(text)
        if found[3] in ("python", "sh", "bash")
    ]


def needs_peers(block):
    return block.language == "python" and not block.not_run and bool(PEERS.search(block.code))


def write_files(folder):
    """The files that any example may name."""
    model = tiny.with_template(tiny.with_tokenizer(folder / RELEASED))
    (model / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    lines = tiny.TEXT.splitlines()
    texts = {"text": tiny.TEXT, "prompt": lines[0], "other": tiny.TEXT * 2, "corpus": tiny.TEXT * 40}
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, "utf-8")
    (folder / "corpus").mkdir()
    records = {
        "corpus/part-0.jsonl": [{"text": line} for line in lines],
        "questions.jsonl": [
            {"prompt": "The new boats were", "choices": [" blue.", " red."], "label": 0},
            {"prompt": "The café stood on the", "choices": [" hill.", " quay."], "label": 1},
        ],
    }
    for name, rows in records.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    _write_ggufs(folder)
    tiny.result("logits", model, folder / "prompt.txt", "--layers", "--out", folder / "dump.npz")
    return folder


def _write_ggufs(folder):
    ids = tiny.byte_tokenizer().get_vocab()
    # The file needs a merge, and the merge a token. So a byte that UTF-8 lacks gives way.
    tokens = [*sorted(ids, key=ids.get)[:-1], "~~"]
    keys = metadata(model="gpt2", pre="gpt-2", tokens=tokens, merges=["~ ~"], bos_token_id=1, eos_token_id=2)
    keys |= metadata(token_type=[3 if token in ("<s>", "</s>") else 1 for token in tokens], add_bos_token=False)
    keys |= {"tokenizer.chat_template": tiny.TEMPLATE}
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    quantised = {
        tensor.name: (gguf.quants.quantize(gguf.quants.dequantize(tensor.data, tensor.tensor_type), q8_0), "Q8_0")
        for tensor in gguf.GGUFReader(LLAMA_GGUF).tensors
        if len(tensor.shape) == 2 and tensor.shape[0] % 32 == 0
    }
    altered_gguf(folder / "model.gguf", keys=keys)
    altered_gguf(folder / "model-Q8_0.gguf", keys=keys, tensors=quantised)


def shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "XDG_CACHE_HOME": os.devnull}
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", script],
        stdin=subprocess.DEVNULL,
        env=variables,
        capture_output=True,
        text=True,
    )


def jaxref_words(command, assignments=()):
    """The words of a `jaxref` or `jaxref-bake` command as the shell expands them, and whether nothing else is there."""
    found = re.match(r"((?:\w+=\S+ +)*)(jaxref(?:-bake)? (?:\"[^\"]*\"|'[^']*'|[^|;&<>()`\"'#\n])*)(.*)", command, re.S)
    if not found:
        return None, False
    arguments = re.sub(r" [12]$", "", found[2]) if found[3].startswith(">") else found[2]
    words = shell("\n".join([*assignments, f"printf '%s\\0' {arguments}"])).stdout.split("\0")[:-1]
    return words, not found[1] and found[3][:1] in ("", "#")


def run_command(command, assignments):
    """jaxref's own commands run in this process, which has imported JAX already."""
    assert not REACHES_OUT.search(command), f"{command}\nneeds `<!-- not run: REASON -->` before its block"
    words, alone = jaxref_words(command, assignments)
    if alone:
        done = tiny.run(*(["bake", *words[1:]] if words[0] == "jaxref-bake" else words[1:]))
    else:
        process = shell("\n".join([*assignments, command]))
        done = tiny.Finished(process.returncode, process.stdout, process.stderr)
    print(f"$ {command}\n{done.out}{done.err}")
    found_a_fault = done.status == 1 and (words or [])[1:2] == ["check"] and "Traceback" not in done.err
    assert done.status == 0 or found_a_fault, f"{command}\nexits with {done.status}: {done.err}"


@contextlib.contextmanager
def reader_in(folder):
    whole = BakeSettings.of

    def short(*arguments):
        settings = whole(*arguments)
        cut = {name: min(getattr(settings, name) or most, most) for name, most in SHORT_BAKE.items()}
        return dataclasses.replace(settings, epochs=None, **cut)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(mock.patch.object(BakeSettings, "of", short))
        stack.enter_context(mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", MPLBACKEND="Agg"))
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(jax.set_mesh(None))  # on leaving, it undoes a page's own
        stack.callback(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64)
        yield


def run_page(page, files, folder, *, peers=False):
    """Gives the page's namespace. Without `peers`, skips what imports one, and what uses the results of that."""
    names, assignments, missing = {"__name__": "example"}, [], set()
    with reader_in(shutil.copytree(files, folder, dirs_exist_ok=True)):
        for block in (block for block in blocks(page) if not block.not_run):
            defines, uses = block.defines_and_uses()
            if (needs_peers(block) and not peers) or uses & missing:
                missing |= {name for name in defines if not Path(name).exists()}
            elif block.language == "python":
                exec(block.compiled(), names)
                missing -= defines
            else:
                for command in block.commands():
                    if ASSIGNMENT.fullmatch(command):
                        assignments.append(command)
                    else:
                        run_command(command, assignments)
    return names
