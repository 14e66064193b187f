"""One tiny bake, whose shapes and settings most tests share so that they share its compiled programs."""

from pathlib import Path

import numpy as np

from jaxref.checkpoint.source import decode
from jaxref.loading.layout import lay_out
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from jaxref.loading.tokenizer_files import companions_of
from jaxref.weights.matrix import Matrix
from jaxref_training.export import Export
from jaxref_training.methods import neuron_shapes
from jaxref_training.settings import BakeSettings

DATA = Path(__file__).parents[1] / "data"
MODELS = DATA / "conformance"
LLAMA = MODELS / "llama"
COMMON = {"chunk": 16, "held_out": 3, "batch": 3, "eval_every": 2, "shuffle": True, "anchor": 0.1}
MASK = COMMON | {
    "recipe": "mask",
    "mask_steps": 4,
    "mask_rate": 0.5,
    "mask_start": 0.3,
    "target_sparsity": 0.2,
    "polish_steps": 4,
    "polish_rate": 1e-3,
    "polish_layers": 1,
    "train_attention": True,
    "width_multiple": 2,
    "export_type": "float32",
}
LORA = COMMON | {"recipe": "lora", "polish_steps": 4, "polish_rate": 3e-3, "lora_rank": 2, "export_type": "float32"}
PRUNE = LORA | {"recipe": "prune", "width_multiple": 2, "heal_steps": 4, "heal_rate": 3e-3}


def write_tokens(path, seed=0, count=200):
    """A text that uses few of the tokens, which a few steps can learn."""
    np.save(path, np.random.default_rng(seed).integers(3, 12, count))
    return path


def tensors_of(model):
    source = open_checkpoint(model).source
    return {name: source.values(name) for name in source.tensors}


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_flags(settings):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in settings.items()]


def weights_of(checkpoint):
    def values(placement):
        weight = placement.read(checkpoint.source)
        if isinstance(weight, Matrix):
            weight = decode(weight.data, weight.kind, weight.columns, weight.shared) if weight.packed else weight.data
        return weight.astype(np.float64)

    return {(layer, role): values(at) for layer, role, at in lay_out(checkpoint.spec, checkpoint.source)}


REPLACED = ("gate", "expert_gate", "shared_gate", "key", "ffn_norm")


def made_up_skill(base, trains=True):
    """About half of the first layer's neurons off and more of the others', adapters on it, and new weights last."""
    generator, tensors = np.random.default_rng(0), {}
    for layer in range(base.spec.layers):
        for part, shape in neuron_shapes(base.spec, layer).items():
            ranks = generator.random(shape).argsort(axis=-1)
            tensors[f"{layer}.{part}mask"] = ranks < shape[-1] // (4 if layer else 2) - generator.integers(
                0, 2, (*shape[:-1], 1)
            )
    for (layer, role), weight in weights_of(base).items() if trains else ():
        declared = base.spec.weights_of(layer)[role]
        if layer == 0 and declared.trained and declared.is_matrix:
            tensors[f"0.{role}.up"] = generator.normal(0, 0.1, (*weight.shape[:-1], 2)).astype(np.float32)
            tensors[f"0.{role}.down"] = generator.normal(0, 0.1, (*weight.shape[:-2], 2, weight.shape[-1])).astype("f4")
        elif layer == base.spec.layers - 1 and role.removesuffix("_bias") in REPLACED:
            tensors[f"{layer}.{role}"] = generator.normal(0, 0.1, weight.shape).astype(np.float32)
    return Skill(Fingerprint.of(base), tensors)


def written(base, skill, folder, **settings):
    export = Export(base, skill, BakeSettings.of(settings))
    folder.mkdir()
    export.write(folder, companions_of(base.origin), {})
    return open_checkpoint(folder)
