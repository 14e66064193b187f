"""Every number of a bake. The flags, the keys of a TOML file and the arguments of `bake` all come from this table."""

import difflib
import math
import numbers
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from jaxref.boundary.writing import FileName
from jaxref.errors import InputError

LARGEST = (1 << 31) - 1


@dataclass(frozen=True)
class SettingRule:
    type: type
    expected: str
    allows: Callable[[Any], bool] = lambda value: True

    def checked(self, name: str, value: Any) -> Any:
        accepted = {int: numbers.Integral, float: numbers.Real}.get(self.type, self.type)
        if not isinstance(value, accepted) or isinstance(value, bool) != (self.type is bool) or not self.allows(value):
            raise InputError(f"{flag(name)} must be {self.expected}, not {value!r}")
        return self.type(value)


def _whole(least: int) -> SettingRule:
    return SettingRule(int, f"a whole number from {least} to {LARGEST}", lambda value: least <= value <= LARGEST)


def _one_of(*choices: str) -> SettingRule:
    return SettingRule(str, f"{', '.join(choices[:-1])} or {choices[-1]}", lambda value: value in choices)


FINITE = SettingRule(float, "a finite number", lambda value: abs(value) < 1e308)
POSITIVE = SettingRule(float, "a number above 0", lambda value: 0 < value < 1e308)
NOT_NEGATIVE = SettingRule(float, "a number from 0 up", lambda value: 0 <= value < 1e308)
FRACTION = SettingRule(float, "a fraction from 0 to below 1", lambda value: 0 <= value < 1)
TEXT_LENGTH = SettingRule(int, "0, or a whole number from 4 up", lambda value: value == 0 or 4 <= value <= LARGEST)
SWITCH = SettingRule(bool, "true or false")


RECIPES = ("prune", "lora", "mask")
HELD_OUT = 12  # chunks, unless there are many records


def _setting(default: Any, rule: SettingRule, help: str, *, only: str = "", free: bool = False, **own: Any) -> Any:
    """`only` names the recipes that read this, `free` lets a resume change it, and `own` has recipes' own defaults."""
    recipes = only.split() or RECIPES
    return field(default=default, metadata={"rule": rule, "help": help, "own": own, "recipes": recipes, "free": free})


@dataclass(frozen=True)
class BakeSettings:
    """A default of None depends on the corpus. `for_chunks` and `for_rows` settle those."""

    recipe: str = _setting(
        "lora",
        _one_of(*RECIPES),
        "lora: train adapters. prune: then remove neurons, and heal. mask: train a mask, then polish.",
    )
    target_sparsity: float = _setting(
        0.0, FRACTION, "The fraction of neurons to remove, or for a mask to reach.", only="prune mask", prune=0.1
    )

    chunk: int = _setting(256, _whole(2), "Tokens in a chunk.")
    longest_record: int = _setting(
        0, _whole(0), "Cut a longer record with a prompt; 0 is --chunk if that is given, or else the model's context."
    )
    pack: int = _setting(128, _whole(0), "Short records share rows of so many tokens, up to --chunk; 0 packs none.")
    add_end_token: bool = _setting(True, SWITCH, "End each answer with the model's end token, if it lacks one.")
    mix_records: bool = _setting(True, SWITCH, "Put the records in a random order before any are held out.")
    held_out: int = _setting(None, _whole(1), "The first so many chunks or records never train.")
    min_chunks: int = _setting(0, _whole(0), "Refuse a shorter corpus; 0 is twice --held-out.", free=True)
    train_chunks: int = _setting(0, _whole(0), "Train on at most so many chunks; 0 is all.")
    batch: int = _setting(1, _whole(1), "Chunks or packed rows in a step, over all devices.")
    shuffle: bool = _setting(True, SWITCH, "Take the training chunks in a new order on each pass.", mask=False)
    seed: int = _setting(0, _whole(0), "For shuffling, the adapters' first values and the text that the base writes.")

    adam_beta1: float = _setting(0.9, FRACTION, "Adam's decay of the gradient's mean.")
    adam_beta2: float = _setting(0.999, FRACTION, "Adam's decay of the gradient's mean square.")
    adam_epsilon: float = _setting(1e-8, POSITIVE, "Added to Adam's denominator.")
    clip: float = _setting(1.0, POSITIVE, "The largest global norm of a gradient.")
    anchor: float = _setting(1.0, NOT_NEGATIVE, "The weight of the KL on rehearsed text; 0 is none.", prune=0.05)
    rehearsal: int = _setting(None, TEXT_LENGTH, "Tokens of the base's own text for each row; 0 rehearses the corpus.")
    eval_every: int = _setting(None, _whole(1), "Steps between scorings of the held-out chunks.", mask=30)

    mask_steps: int = _setting(240, _whole(0), "Steps that train the mask.", only="mask")
    mask_rate: float = _setting(0.1, POSITIVE, "The mask's learning rate.", only="mask")
    mask_start: float = _setting(2.0, FINITE, "Each neuron's first logit.", only="mask")
    mask_threshold: float = _setting(0.5, FRACTION, "A neuron stays on if its sigmoid is above this.", only="mask")
    penalty: float = _setting(0.01, NOT_NEGATIVE, "The first weight of the mask's mean in the loss.", only="mask")
    penalty_increase: float = _setting(0.005, NOT_NEGATIVE, "Added to that weight at each scoring.", only="mask")

    epochs: float = _setting(None, POSITIVE, "Passes over the corpus, in place of --polish-steps.", free=True)
    polish_steps: int = _setting(None, _whole(0), "Steps that train weights or adapters.", mask=120)
    polish_rate: float = _setting(None, POSITIVE, "Their highest learning rate, which falls as a cosine.", mask=1e-5)
    warm_up: float = _setting(0.05, FRACTION, "The fraction of those steps in which the rate rises.", mask=0.0)
    polish_layers: int = _setting(4, _whole(1), "Polish the last so many layers.", prune=LARGEST, lora=LARGEST)
    train_attention: bool = _setting(False, SWITCH, "Polish those layers' mixers and norms too.", only="mask")
    lora_rank: int = _setting(16, _whole(1), "The rank of each adapter.", only="prune lora")
    lora_alpha: float = _setting(32.0, POSITIVE, "Adapters are scaled by this over their rank.", only="prune lora")
    weaken: bool = _setting(None, SWITCH, "Scale the trained adapters by --adapter-share.", only="prune lora")
    adapter_share: float = _setting(0.85, POSITIVE, "The share of the adapters to keep.", only="prune lora", prune=0.75)

    heal_steps: int = _setting(None, _whole(0), "Steps that distil the unpruned model into the pruned.", only="prune")
    heal_rate: float = _setting(2e-4, POSITIVE, "Their highest learning rate.", only="prune")
    prune_tokens: int = _setting(32768, _whole(1), "Choose neurons on at most so many corpus tokens.", only="prune")

    dtype: str = _setting("float64", _one_of("float64", "float32"), "Compute in float64 or float32.")
    devices: int = _setting(0, _whole(0), "Split a batch over so many; 0 is as many as it can fill.", free=True)
    save_every: int = _setting(30, _whole(1), "Steps between checkpoints; each scoring saves one too.", free=True)

    widths: str = _setting("uniform", _one_of("uniform", "per-layer"), "uniform or per-layer.", free=True)
    width_multiple: int = _setting(32, _whole(1), "The number of neurons kept is a multiple of this.", free=True)
    export_type: str = _setting(
        "auto",
        _one_of("auto", "float32", "float16", "bfloat16", "q8_0"),
        "For matrices whose values change: auto, float32, float16, bfloat16 or q8_0.",
        free=True,
    )

    @classmethod
    def of(
        cls, given: Mapping[str, Any], file: FileName | None = None, defaults: Mapping[str, Any] | None = None
    ) -> "BakeSettings":
        """What is `given` wins over the TOML `file`, then come `defaults` and the recipe's. None is not given."""
        values = _checked(_read_toml(file), f"{file}: ") if file is not None else {}
        values |= _checked(given, "")
        if "epochs" in values and "polish_steps" in values:
            raise InputError("give --epochs or --polish-steps, not both")
        if "chunk" in values and not values.get("longest_record"):
            values["longest_record"] = values["chunk"]
        values = _checked(defaults or {}, "") | values
        recipe = values.get("recipe", cls.recipe)
        return cls(**{each.name: each.metadata["own"].get(recipe, each.default) for each in fields(cls)} | values)

    def for_chunks(self, records: int) -> "BakeSettings":
        """An answer must come out exactly, so its adapters are kept whole."""
        return self._settled(held_out=min(max(HELD_OUT, records // 20), 100), weaken=not records)

    def for_rows(self, rows: int, packed: bool) -> "BakeSettings":
        """For so many `rows`. `prune` learns faster, to gain on the corpus what it will then lose with its neurons."""
        one_pass, all_rates = rows / self.batch, 0.16 if packed or self.recipe == "prune" else 0.08
        usual = math.ceil(max(one_pass, min(2 * one_pass, 1000), min(8 * one_pass, 160) * packed))
        steps = math.ceil(self.epochs * one_pass) if self.epochs else self.polish_steps
        steps = _whole(0).checked("polish_steps", usual if steps is None else steps)
        return replace(self, polish_steps=steps)._settled(
            polish_rate=min(max(all_rates / max(steps, 1), 1e-4), 1e-3),
            eval_every=max(math.ceil(steps / 4), 10),
            rehearsal=max(min(self.pack if packed else self.chunk, self.chunk, 256) // 4, 4),
            heal_steps=math.ceil((steps or usual) / 3),
        )

    def _settled(self, **values: Any) -> "BakeSettings":
        """Of those that the recipe reads."""
        return replace(
            self, **{name: values[name] for name, now in self.binding().items() if now is None and name in values}
        )

    def binding(self) -> dict[str, Any]:
        """The settings that decide what training gives, and so cannot change within a bake."""
        read = (each for each in fields(self) if self.recipe in each.metadata["recipes"])
        bound = {each.name: getattr(self, each.name) for each in read if not each.metadata["free"]}
        return bound | ({"width_multiple": self.width_multiple} if self.recipe == "prune" else {})

    def unread(self) -> list[str]:
        """The flags that were set, but belong to another recipe."""
        others = (each for each in fields(self) if self.recipe not in each.metadata["recipes"])
        return [flag(each.name) for each in others if getattr(self, each.name) != each.default]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    rules = {each.name: each.metadata["rule"] for each in fields(BakeSettings)}
    checked: dict[str, Any] = {}
    for key, value in values.items():
        if (name := key.replace("-", "_")) not in rules:
            hints = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, rules, 1))
            raise InputError(f"{origin}there is no setting {key!r}{hints}")
        if name in checked:
            raise InputError(f"{origin}the setting {name!r} is given twice")
        try:
            checked |= {} if value is None else {name: rules[name].checked(name, value)}
        except InputError as error:
            raise InputError(f"{origin}{error}") from None
    return checked


def _read_toml(file: FileName) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(os.path.expanduser(file)).read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None
