"""A whole bake: read, train, export, score what was written, report."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from jaxref.checkpoint.locate import ModelName
from jaxref.errors import InputError
from jaxref.hooks.modes import EXACT
from jaxref.input_files import protect_inputs
from jaxref.loading.skill import Fingerprint, Skill
from jaxref.model import Model, load
from jaxref.subject import Subject
from jaxref.text.tokenizer import TOKENIZER_FILE
from jaxref.writing import FileName, writing
from jaxref_training.batches import mesh_for
from jaxref_training.checkpoints import Checkpoints
from jaxref_training.corpus import Chunks, Corpus, Reader
from jaxref_training.export import Export
from jaxref_training.folder import MODEL, PLOT, REPORT, SKILL, WRITTEN, BakeFolder
from jaxref_training.gguf_export import write_gguf
from jaxref_training.methods import methods_of, neuron_count
from jaxref_training.phases import Trainer
from jaxref_training.plot import plot_curves
from jaxref_training.progress import Display, Progress
from jaxref_training.record import Record
from jaxref_training.report import Evaluation, cautions, report_of
from jaxref_training.safetensors_export import read_companions, write_safetensors
from jaxref_training.settings import Settings

PROVENANCE = ("model", "overrides", "ignored_keys", "family", "device", "dtype", "versions")


def bake(
    model: ModelName,
    corpus: FileName | Sequence[FileName],
    out: FileName,
    *,
    eval: FileName | Sequence[FileName] = (),
    config: FileName | None = None,
    tokenizer: ModelName | None = None,
    encoding: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Sequence[str] = (),
    bos: bool | None = None,
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Bakes `corpus` into `model`, writes the result under `out`, and returns the report. It resumes if it can.

    The arguments are those of `jaxref-bake`, with `_` for `-`. `config` is a TOML file of settings.
    `overrides` and `ignore_keys` stand for `--set` and `--ignore-key`.

    >>> report = bake("HuggingFaceTB/SmolLM2-135M-Instruct", "plays.txt", "baked", recipe="lora", eval="other.txt")
    >>> report["written"] < report["base"]
    True
    """
    chosen, files, unseen = Settings.of(settings, config), _listed("corpus", corpus), _listed("eval", eval)
    outputs = [Path(out) / name for name in WRITTEN]
    protect_inputs(outputs, model, tokenizer=tokenizer, texts=[*files, *unseen], others=filter(None, [config]))
    subject = Subject(model, tokenizer=tokenizer, overrides=overrides, ignore_keys=ignore_keys, bos=bos)
    base, mesh = subject.checkpoint, mesh_for(chosen.devices, chosen.batch)
    if chosen.export_type == "q8_0" and not base.location.is_gguf:
        raise InputError("--export-type q8_0 needs a GGUF base: safetensors has no such type")
    reader, chunks = _read_corpus(subject, files, chosen, encoding, BakeFolder(Path(os.path.expanduser(out))))
    texts = {os.fspath(file): _eval_chunks(reader, file) for file in unseen}
    companions = {} if base.location.is_gguf else read_companions(base)
    if tokenizer is not None:
        companions[TOKENIZER_FILE] = subject.tokenizer.backend.to_str().encode()
    fingerprint = Fingerprint.of(base)
    # N-gram hashes are 64-bit integers, whatever the floats are.
    x64 = chosen.dtype == "float64" or any(block.ngram for block in base.spec.blocks)

    with BakeFolder.locked(out) as folder, jax.enable_x64(x64), Display(progress) as show:
        reading = subject.changes() | {"bos": reader.bos}
        folder.claim(
            fingerprint,
            lambda other: fingerprint.difference(other, base),
            chunks.sha256(),
            chosen.binding(),
            reading,
            bos,
        )
        trainer = Trainer(chosen, chunks, mesh, Checkpoints(folder), show)
        record, before = _train(trainer, subject, texts)

        skill = _skill_of(record, chosen, fingerprint)
        export = Export(base, skill, chosen)
        with writing(f"the results in {folder.path}", trainer.checkpoints.whereabouts()), folder.scratch() as scratch:
            show(Progress("writing the model"))
            skill.write(scratch / SKILL)
            (scratch / MODEL).mkdir()
            if base.location.is_gguf:
                write_gguf(scratch / MODEL, base, export)
            else:
                write_safetensors(scratch / MODEL, base, export, companions)

            show(Progress("scoring the written model"))
            written = load(scratch / MODEL)
            evaluations = [Evaluation(name, of, before[name], trainer.score(written, of)) for name, of in texts.items()]
            pruned = 1 - neuron_count(written.spec) / neuron_count(base.spec)
            report = report_of(chosen, chunks, record, trainer.score(written, chunks.held_out), pruned, evaluations)
            report |= {
                "bytes": _sizes(subject, export, scratch),
                "notes": reader.notes
                + _bos_notes(subject, reader)
                + export.notes
                + cautions(chosen, chunks, report["masked"], texts),
                "bos": reader.bos,
                "settings": asdict(chosen),
                "devices": mesh.size if mesh else 1,
                **{key: value for key, value in subject.describe(EXACT, chosen.dtype).items() if key in PROVENANCE},
            }
            (scratch / REPORT).write_text(json.dumps(report, indent=2) + "\n")
            plot_curves(scratch / PLOT, record)
            folder.publish(scratch)
    return report


def _listed(what: str, files: FileName | Sequence[FileName]) -> Sequence[FileName]:
    listed = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(listed, Sequence) or not all(isinstance(file, str | os.PathLike) for file in listed):
        raise InputError(f"{what} must be a file's name, or a list of them; got a {type(files).__name__}")
    return listed


def _read_corpus(
    subject: Subject, files: Sequence[FileName], settings: Settings, encoding: str | None, folder: BakeFolder
) -> tuple[Reader, Corpus]:
    """A bake that left BOS to the tokenizer goes on as it began, even if the tokenizer's choice has changed since."""

    def read(bos: bool | None) -> tuple[Reader, Corpus]:
        reader = Reader(subject.with_bos(bos), settings.chunk, encoding)
        return reader, Corpus.split(reader.read(files), settings)

    if subject.asked_bos is None and (begun := folder.corpus_under_default_bos()):
        for bos in (None, False, True):
            with contextlib.suppress(InputError):  # the last line raises it, if no choice fits
                if (found := read(bos))[1].sha256() == begun:
                    return found
    return read(subject.asked_bos)


def _bos_notes(subject: Subject, reader: Reader) -> list[str]:
    if reader.bos == subject.with_bos(None).bos:
        return []
    way = "without" if reader.bos is None else "with"
    return [f"The model was trained {way} BOS, which is not its tokenizer's default. Prompt it {way} BOS too."]


def _eval_chunks(reader: Reader, file: FileName) -> Chunks:
    if not len(chunks := reader.read([file], keep_short=True)):
        raise InputError(f"{file} is too short: it has no token to score")
    return chunks


def _train(trainer: Trainer, subject: Subject, texts: dict[str, Chunks]) -> tuple[Record, dict[str, float]]:
    """Also gives the base's loss on each text. The base leaves memory on return, before the export is loaded."""
    base = trainer.prepared(Model.from_source(subject.spec, subject.source))
    return trainer.train(base), {name: trainer.score(base, chunks) for name, chunks in texts.items()}


def _skill_of(record: Record, settings: Settings, base: Fingerprint) -> Skill:
    tensors = {
        f"{layer}.{name}": tensor
        for method in methods_of(settings)
        for layer, trained in record.phases[method.phase].best.items()
        for name, tensor in method.for_skill(trained).items()
    }
    return Skill(base, tensors)


def _sizes(subject: Subject, export: Export, scratch: Path) -> dict[str, int]:
    """Tensors compare with tensors; the files also hold headers and the tokenizer."""
    return {
        "base_tensors": sum(info.nbytes for info in subject.source.tensors.values()),
        "model_tensors": sum(info.nbytes for info in export.tensors.values()),
        **{name: sum(file.stat().st_size for file in (scratch / name).iterdir()) for name in (MODEL, SKILL)},
    }
