"""A whole bake: read, train, export, score what was written, report."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxref import lora, migrations
from jaxref.boundary.writing import FileName, writing
from jaxref.checkpoint.locate import ModelName
from jaxref.checkpoint.source import Source, can_decode
from jaxref.checkpoint.writing import as_json, write_files
from jaxref.corpus.columns import Columns
from jaxref.corpus.corpus import IN_MEMORY, Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.formats import ReadOptions
from jaxref.corpus.input_files import protect_inputs
from jaxref.corpus.protocols import Format
from jaxref.errors import InputError, UnsupportedError
from jaxref.evaluation.documents import context_of
from jaxref.hooks.modes import EXACT
from jaxref.loading.adapter import takes_adapters
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from jaxref.loading.tokenizer_files import companions_of
from jaxref.model import Model, read_model
from jaxref.reference import resolve
from jaxref.running.allocator import release_free_pages
from jaxref.running.executor import Executor
from jaxref.running.mesh import size_of
from jaxref.running.provenance import describe, model_notes
from jaxref.saving import checkpoint_of
from jaxref_training.checkpoints import Checkpoints, History
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.corpus import Chunker, Data, inputs_of, read_corpus
from jaxref_training.export import Export
from jaxref_training.folder import ADAPTER, MODEL, PLOT, REPORT, SKILL, WRITTEN, BakeFolder, files_in
from jaxref_training.loss import mesh_for
from jaxref_training.methods import methods_of, neuron_count
from jaxref_training.phases import Trainer
from jaxref_training.progress import Display
from jaxref_training.report import Evaluation, cautions, plot_curves, report_of
from jaxref_training.sampling import Prompt
from jaxref_training.settings import BakeSettings
from jaxref_training.tokenizer_export import tokenizer_files, tokenizer_metadata
from jaxref_training.widths import neurons_to_remove

PROVENANCE = ("model", "overrides", "ignored_keys", "family", "device", "dtype", "product", "versions")


def bake(
    model: ModelName | Model,
    corpus: Data,
    out: FileName,
    *,
    eval: Data = (),
    config: FileName | None = None,
    tokenizer: ModelName | None = None,
    encoding: str | None = None,
    format: str = "auto",
    field: str | None = None,
    prompt_field: str | None = None,
    answer_field: str | None = None,
    messages_field: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Sequence[str] = (),
    bos: bool | None = None,
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Specialises a model on a corpus, and writes it for other engines, as `jaxref-bake` does.

    Args:
        model: The base model: a folder, a file or a hub id, or a `Model`, which is copied.
        corpus: A path, a list of paths, or records, such as a list of dicts or a `datasets.Dataset`.
        out: The bake's folder. The same call resumes in it.
        eval: Other data, given as `corpus` is, to score before and after.
        config: A TOML file of settings. A keyword wins over it.
        tokenizer: Another tokenizer than the model's. It and its chat template are written with the results.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or UTF-32.
        format: How to read the files. By default, their names and first bytes tell.
        field: The column that holds running text.
        prompt_field: The column that holds a prompt.
        answer_field: The column that holds its answer.
        messages_field: The column that holds a conversation.
        overrides: Other values for keys of the config, as in `jaxref.open`.
        ignore_keys: Keys of the config to leave out.
        bos: Whether to open text with the BOS token. By default, the tokenizer decides.
        progress: Show progress while it runs.
        **settings: The command's other flags, with `_` for `-`, such as `recipe="prune"` or `epochs=3`.

    Returns:
        The report, which is also written to `report.json` in `out`.

    Examples:
        >>> report = bake("HuggingFaceTB/SmolLM2-135M-Instruct", "plays.txt", "baked", epochs=3, eval="other.txt")
        >>> report["written"] < report["base"]
        True
    """
    begun = BakeFolder(place := Path(os.path.expanduser(out))).begun()
    chosen = BakeSettings.of(settings, config, migrations.bake_defaults(begun))
    if format not in list(Format):
        raise InputError(f"--format must be one of {', '.join(Format)}, not {format!r}")
    reading = ReadOptions(Format(format), Columns(field, prompt_field, answer_field, messages_field), encoding)
    documents = Corpus(inputs_of("corpus", corpus), reading, skipped=place, training=True)
    unseen = {
        each if isinstance(each, str) else IN_MEMORY: Corpus([each], reading, training=True, lenient=True)
        for each in inputs_of("eval", eval)
    }
    read = [documents, *unseen.values()]
    paths = [path for each in read for path in each.paths]
    outputs = [Path(out) / name for name in WRITTEN]
    named = None if isinstance(model, Model) else model
    protect_inputs(outputs, named, tokenizer=tokenizer, texts=paths, others=filter(None, [config]))
    base = resolve(model, "bake", (), overrides=overrides, ignore_keys=ignore_keys).executor.weights
    base = checkpoint_of(base) if isinstance(base, Model) else base
    encoder, mesh = Encoder(base, tokenizer, bos), mesh_for(chosen.devices, chosen.batch)
    if base.origin.adapter:
        raise UnsupportedError(f"{model} has a PEFT adapter, and a bake needs a whole base: merge the two first")
    for name, info in base.source.tensors.items():
        if not (base.origin.location.is_gguf or can_decode(info.kind)):
            raise UnsupportedError(f"a bake could not write the tensor {name!r} again, since its type is {info.kind}")
    if chosen.recipe != "lora" and not neuron_count(base.spec):
        raise UnsupportedError(
            f"the {chosen.recipe} recipe removes feed-forward neurons, and this {base.spec.family} model has none: "
            "use --recipe lora"
        )
    if chosen.export_type == "q8_0" and not base.origin.location.is_gguf:
        raise InputError("--export-type q8_0 needs a GGUF base: safetensors has no such type")
    with documents:
        reader, chunks = read_corpus(documents, encoder, chosen, begun)
    if (chosen := chunks.settings).rehearsal > context_of(encoder):
        raise InputError(f"--rehearsal is {chosen.rehearsal}, and the model reads at most {context_of(encoder)} tokens")
    texts = {name: _eval_chunks(reader, each) for name, each in unseen.items()}
    own_tokenizer = {} if tokenizer is None else tokenizer_files(encoder, tokenizer)
    companions = {} if base.origin.location.is_gguf else companions_of(base.origin, own_tokenizer)
    metadata = tokenizer_metadata(encoder) if own_tokenizer and base.origin.location.is_gguf else {}
    fingerprint = Fingerprint.of(base)
    # N-gram hashes are 64-bit integers, whatever the floats are.
    x64 = chosen.dtype == "float64" or any(block.needs_x64 for block in base.spec.blocks)

    with BakeFolder.locked(out) as folder, jax.enable_x64(x64), Display(progress) as show:
        stated = encoder.origin.changes() | {"bos": reader.bos}
        folder.claim(base, fingerprint, chunks.sha256(), chosen.binding(), stated, bos, reader.encoder.date_in_use())
        checkpoints, prompt = Checkpoints(folder), Prompt(reader.encoder, chunks.held_out[:], chosen)
        trainer = Trainer(chosen, chunks, reader.encoder, mesh, checkpoints, record := checkpoints.load(), show)
        loaded = _trained(trainer, base, migrations.bake_sampling(begun, chosen.seed))
        scored: list[tuple[str, Chunks | ChunkFile]] = [("held-out", chunks.held_out)]
        scored += [("other text", trainer.other_text), *texts.items()]
        before, first_sample = [trainer.measured(loaded, each) for _, each in scored], prompt.continuation(loaded)

        skill = _skill_of(record, chosen, fingerprint)
        export = Export(base, skill, chosen)
        with writing(f"the results in {folder.path}", checkpoints.whereabouts()), folder.scratch() as scratch:
            show("writing the model")
            skill.write(scratch / SKILL)
            write_files(scratch / SKILL, own_tokenizer)
            if chosen.recipe == "lora" and skill.tensors and takes_adapters(base.spec):
                lora.save(lora.apply(loaded, skill.tensors), scratch / ADAPTER)
                write_files(scratch / ADAPTER, own_tokenizer)
            del loaded  # before the written model takes its place
            release_free_pages()
            (scratch / MODEL).mkdir()
            export.write(scratch / MODEL, companions, metadata)

            show("scoring the written model")
            written = read_model(open_checkpoint(scratch / MODEL))
            evaluations = (
                Evaluation(name, each, first, trainer.measured(written, each))
                for (name, each), first in zip(scored, before, strict=True)
            )
            neurons = neuron_count(base.spec)
            pruned = (neurons - neuron_count(written.spec)) / max(neurons, 1)
            report = report_of(chosen, chunks, record, pruned, *evaluations)
            report |= {
                "parameters": {"base": _parameters(base.source), "model": _parameters(export)},
                "bytes": _sizes(base, export, scratch),
                "sample": prompt.sample(first_sample, prompt.continuation(written)),
            }
            notes = [*model_notes(base, EXACT), *reader.notes, *_bos_notes(reader), *export.notes]
            report |= {
                "files": [account for each in read for account in each.accounts],
                "notes": notes + cautions(chosen, chunks, report, texts),
                "bos": reader.bos,
                "settings": asdict(chosen),
                "devices": size_of(mesh),
            }
            described = describe(Executor(base), EXACT, chosen.dtype)
            report |= {key: described[key] for key in PROVENANCE}
            (scratch / REPORT).write_bytes(as_json(report))
            plot_curves(scratch / PLOT, record)
            folder.publish(scratch)
    return report


def _bos_notes(reader: Chunker) -> list[str]:
    try:
        if reader.bos == reader.encoder.with_bos(None).bos:
            return []
    except UnsupportedError:  # token ids need no tokenizer that can be read
        return []
    way = "without" if reader.bos is None else "with"
    return [f"The model was trained {way} BOS, which is not its tokenizer's default. Prompt it {way} BOS too."]


def _eval_chunks(reader: Chunker, documents: Corpus) -> ChunkFile:
    with documents:
        if not len(chunks := reader.read(documents, keep_short=True)):
            raise InputError(f"{documents.name} is too short: it has no token to score")
    return chunks


def _trained(trainer: Trainer, checkpoint: Checkpoint, sampling: dict[str, Any] | None) -> Model:
    """Gives the base."""
    settings, removed = trainer.settings, {}
    if settings.recipe == "prune":
        removed = neurons_to_remove(checkpoint, settings.target_sparsity, settings.width_multiple)
    base = trainer.prepared(read_model(checkpoint))
    trainer.train(base, removed, None if trainer.mesh else sampling)  # a mesh cannot call the host in order
    return base


def _skill_of(record: History, settings: BakeSettings, base: Fingerprint) -> Skill:
    """Pruning's arrays include the adapters before it. Those that heal it extend its factors."""
    tensors: dict[str, np.ndarray] = {}
    as_skill = {method.phase: method.for_skill for method in methods_of(settings)}
    for phase, found in record.phases.items():
        for layer, arrays in found.best.items():
            for name, tensor in as_skill.get(phase, dict)(arrays).items():
                if phase == "heal" and (earlier := tensors.get(f"{layer}.{name}")) is not None:
                    tensor = np.concatenate([earlier, tensor], -1 if name.endswith(".up") else -2)
                tensors[f"{layer}.{name}"] = tensor
    return Skill(base, tensors)


def _parameters(source: Source) -> int:
    return sum(math.prod(info.shape) for info in source.tensors.values())


def _sizes(base: Checkpoint, export: Export, scratch: Path) -> dict[str, int]:
    """Tensors compare with tensors; the files also hold headers and the tokenizer."""
    return {
        "base_tensors": sum(info.nbytes for info in base.source.tensors.values()),
        "model_tensors": sum(info.nbytes for info in export.tensors.values()),
        **{name: sum(file.stat().st_size for file in files_in(scratch / name)) for name in (MODEL, SKILL)},
    }
