"""Records the jaxref that Python imports, as a release that every later one must serve.

Run `python -m tests.release.record` at the release's commit, and commit the two files that it names. It never replaces
a record: an old one is a promise.
"""

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

import jaxref
from tests.evaluation.tiny import TEMPLATE, TEXT, byte_tokenizer
from tests.quantised import writers
from tests.release import commands, names, stored
from tests.release.commands import printed
from tests.release.promised import Manual

# Runs a command, and kills it as it is about to give a file this name for the n-th time.
KILLED = """
import os, pkgutil, signal, sys
entry, name, left = sys.argv.pop(1), sys.argv.pop(1), [None] * int(sys.argv.pop(1))
def watch(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == name and not (left.pop() or left):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
pkgutil.resolve_name(entry)()
"""


def kill(line, name, count=1):
    script, *arguments = shlex.split(line)
    done = subprocess.run([sys.executable, "-c", KILLED, commands.SCRIPTS[script], name, str(count), *arguments])
    assert done.returncode == -signal.SIGKILL, line


def part(result, *keys):
    return {key: result[key] for key in keys}


def write_inputs():
    byte_tokenizer(bos=True).save("llama/tokenizer.json")
    Path("text.txt").write_text(TEXT, "utf-8")
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in (TEXT[:75], "", TEXT[5:])))
    Path("llama/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    words = TEXT.split()
    questions = [{"id": at, "prompt": words[at], "choices": [" out", " in"], "label": at % 2} for at in range(4)]
    chats = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": "No."}]} for word in "abc"
    ]
    for name, records in {"questions": questions, "chats": chats}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("table.csv").write_text('prompt,answer\n"The boats, at last,", left.\nThe café, shut.\n', "utf-8")
    blocks = (
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
        partial(writers.fp8, block=(16, 32), name="weight_scale_inv"),
    )
    for name, form in {
        "fp8": blocks,
        "gptq": writers.FORMATS["gptq"],
        "nvfp4": writers.FORMATS["modelopt nvfp4"],
    }.items():
        shutil.rmtree(writers.twins(Path("quantised", name), "mistral", *form)[1])
    config = shutil.copytree("families/qwen2", Path("dual-chunks")) / "config.json"
    dual_chunks = {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}}
    config.write_text(json.dumps(json.loads(config.read_text()) | dual_chunks))
    np.save("ids.npy", np.arange(3, 27))
    np.save("corpus.npy", np.random.default_rng(0).integers(3, 12, 200))
    vocabulary = byte_tokenizer().get_vocab()
    letters = ["<unk>", "<s>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz", "he", "▁t", "▁the"]
    for name in ("smollm", "llama-bpe", "qwen2", "sentencepiece"):
        writer = gguf.GGUFWriter(f"{name}.gguf", "llama")
        if name == "sentencepiece":
            writer.add_tokenizer_model("llama")
            writer.add_token_list(letters)
            writer.add_token_types([2, 3, 3] + [1] * (len(letters) - 3))
            writer.add_token_scores([-float(rank) for rank in range(len(letters))])
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(name)
            writer.add_token_list([*sorted(vocabulary, key=vocabulary.get)[:-1], "he"])
            writer.add_token_merges(["h e"])
        writer.add_bos_token_id(1)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()


def write_dumps():
    printed(f"{stored.LOGITS} logits.npz")
    printed(f"{stored.GRADIENTS} grads.safetensors")
    printed("jaxref eval llama text.txt --window 40 --protocol llama.cpp --kl-divergence-base base.kld")
    with np.load("logits.npz") as exact:
        tokens, logits, layers = exact["tokens"], *(exact[name].astype(np.float32) for name in ("logits", "layers"))
    np.savez("nan.npz", tokens=tokens, logits=np.where(logits == logits.max(), np.nan, logits))
    np.savez(
        "apart.npz", input_ids=tokens[None], logits=logits[None], **{f"layers.{i}": x for i, x in enumerate(layers)}
    )
    save_file({"tokens": tokens, "logits": logits, "hidden_states": layers}, "dump.safetensors")
    printed(f"{stored.CAPTURES} captures.npz")
    with np.load("captures.npz") as captured:
        sites = {f"site/{name}": captured[name].astype(np.float32) for name in ("0.ffn.hidden", "1.ffn.hidden")}
    np.savez("sites.npz", tokens=tokens, logits=logits, layers=layers, **sites)
    log_probs, best = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True), np.argsort(-logits)[:, :8]
    np.savez("top.npz", tokens=tokens, top_ids=best, logits=np.take_along_axis(log_probs, best, axis=-1))
    gradients = {f"grad/{name}": each.astype(np.float32) for name, each in load_file("grads.safetensors").items()}
    np.savez("gradients.npz", tokens=tokens, logits=logits, **gradients)
    dumps = "logits.npz", "apart.npz", "dump.safetensors", "captures.npz", "sites.npz", "top.npz", "gradients.npz"
    lines = [f"jaxref check llama {dump} --precision f32" for dump in dumps]
    kept = {line: part(printed(line), "verdict", "tokens") for line in lines}
    assert all(each["verdict"] == "rounding" for each in kept.values())
    return kept | {
        "jaxref compare base.kld llama": part(printed("jaxref compare base.kld llama"), "tokens", "kl", "a", "b")
    }


def write_evaluations(scratch):
    """A folder keeps digests of the model and the tokenizer, so there is one for each kind of either."""
    lines = [f"jaxref eval models/{checkpoint} ids.npy" for checkpoint in stored.CHECKPOINTS]
    lines += [f"jaxref eval llama text.txt --tokenizer {path}" for path in sorted(Path().glob("*.gguf"))]
    lines += [f"jaxref eval {path} ids.npy" for path in sorted(Path().glob("quantised/*/packed"))]
    lines += [f"jaxref eval llama {name}" for name in ("table.csv", "chats.jsonl", "questions.jsonl --per-token")]
    changes = "--skill prune-skill", "--adapter lora-adapter", "--set rms_norm_eps=0.001", "--kv q8_0", "--no-bos"
    lines += [f"jaxref eval llama text.txt {change}" for change in changes]
    lines.append("jaxref eval dual-chunks ids.npy")
    lines = [f"{line} --window 40" for line in lines]
    lines += [f"jaxref eval {path} ids.npy --window 16" for path in sorted(Path("families").iterdir())]
    lines = [f"{line} --out finished/{number}" for number, line in enumerate(lines)]
    Path("finished").mkdir()
    finished, unfinished = {line: part(printed(line), "nll", "windows") for line in lines}, {}
    for name, batches in {"corpus": 4, "questions": 2, "chats": 1}.items():
        line, out = f"jaxref eval llama {name}.jsonl --window 40 --batch 1 --per-token --out", f"killed-{name}"
        kill(f"{line} {out}", "progress.json", batches + 1)
        summary = printed(f"{line} {scratch / out}")
        summary["resumed_windows"] = json.loads(Path(out, "progress.json").read_text())["tally"]["windows"]
        unfinished[f"{line} {out}"] = {"summary": summary, **stored.rows(scratch / out)}
    return {"finished evaluations": finished, "unfinished evaluations": unfinished}


def write_bakes(scratch):
    bakes, finished, skills, adapters = {}, {}, {}, {}
    for recipe, flags in stored.RECIPES.items():
        line = f"jaxref-bake llama corpus.npy {flags} --eval text.txt --out"
        kill(f"{line} {recipe}", "step-8" if recipe == "mask" else "step-4")
        report = printed(f"{line} {scratch}/{recipe}")
        bakes[f"{line} {recipe}"] = {"report": report, "model": stored.weight_sums(scratch / recipe / "model")}
        if recipe != "mask":
            shutil.copytree(scratch / recipe, f"finished-{recipe}")
            finished[f"{line} finished-{recipe}"] = bakes[f"{line} {recipe}"]
        # This family has experts, a shared expert and both kinds of mixer.
        gentler = "--polish-rate 1e-4" * (recipe != "mask")
        hybrid = printed(f"jaxref-bake models/qwen3_next corpus.npy {flags} {gentler} --out {scratch}/hybrid-{recipe}")
        # A polish that gains nothing leaves nothing in the skill.
        assert report["phases"]["polish"]["chosen_step"] and hybrid["phases"]["polish"]["chosen_step"]
        for model, out in (("llama", recipe), ("models/qwen3_next", f"hybrid-{recipe}")):
            Path(f"{out}-skill").mkdir()
            Path(f"{out}-skill/skill.safetensors").write_bytes((scratch / out / "skill/skill.safetensors").read_bytes())
            skills[f"{model} {out}-skill"] = stored.loss_with(model, f"{out}-skill")
            if recipe == "lora":
                shutil.copytree(scratch / out / "adapter", f"{out}-adapter")
                adapters[f"{model} {out}-adapter"] = stored.loss_with(model, f"{out}-adapter", "--adapter")
    return {"unfinished bakes": bakes, "finished bakes": finished, "skills": skills, "adapters": adapters}


def site_shapes():
    """Each site in the first family that has it."""
    shapes, seen = {}, set()
    for family in sorted(path.name for path in Path("families").iterdir()):
        for site, shape in names.site_shapes(family).items():
            if (kind := site.lstrip("0123456789")) not in seen:
                seen.add(kind)
                shapes.setdefault(family, {})[site] = shape
    return shapes


def interface(manual):
    public = manual.dotted_names()
    lines = {name: line for dotted in sorted(public) for name, line in names.uses(dotted).items()}
    (family,) = (block for block in manual.programs if "FAMILY = " in block)
    return {
        "names": {dotted: names.uses(dotted) for dotted in sorted(public) if _stands_alone(dotted, lines)},
        "exported": {module: names.exported(module) for module in names.MODULES},
        "results": names.results("llama"),
        "adding a family": family.splitlines(),
        "examples": manual.examples(),
        "site shapes": site_shapes(),
        "parameter keys": {checkpoint: names.parameter_keys(checkpoint) for checkpoint in stored.CHECKPOINTS},
        "sites": {checkpoint: names.sites(checkpoint) for checkpoint in ("llama", "deepseek_v3")},
        "flags": commands.flags(),
        "JSON keys": {line: sorted(commands.key_paths(printed(line))) for line in commands.LINES},
    }


def _stands_alone(dotted, lines):
    """A member is recorded with its class."""
    return lines.get(dotted.rpartition(".")[0], "module") == "module"


def as_text(value, depth=0):
    """JSON with a line for each name."""
    if isinstance(value, dict) and depth < 3 and (depth < 2 or len(value) > 1):
        items = [f"{json.dumps(key)}: {as_text(item, depth + 1)}" for key, item in value.items()]
    elif isinstance(value, list) and depth < 2:
        items = list(map(json.dumps, value))
    else:
        return json.dumps(value)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return opening + ",".join(f"\n{'  ' * (depth + 1)}{item}" for item in items) + f"\n{'  ' * depth}{closing}"


def main():
    record, archive = (
        Path(__file__).with_name(f"{jaxref.__version__}.json"),
        stored.FORMATS / f"{jaxref.__version__}.zip",
    )
    if record.exists():
        sys.exit(f"{record} exists: give the new release its own version")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch, contextlib.chdir(folder):
        stored.workplace(Path(folder))
        write_inputs()
        kept = {"dumps": write_dumps(), **write_bakes(Path(scratch)), **write_evaluations(Path(scratch))}
        files = [path for path in sorted(Path().rglob("*")) if not path.is_symlink()]
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
            for path in files:
                writer.write(path)
        manual = Manual(Path(jaxref.__file__).parents[1])
        record.write_text(as_text(manual.part_of(interface(manual) | kept)) + "\n")
    print(record, archive, sep="\n")


if __name__ == "__main__":
    main()
