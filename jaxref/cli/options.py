"""The arguments that several commands share."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import jaxref
from jaxref.corpus.protocols import Dtype, Format, Protocol
from jaxref.errors import InputError
from jaxref.hooks.modes import Activations, Arithmetic, KVStorage, StateStorage

if TYPE_CHECKING:
    from jaxref.corpus.encoder import Encoder
    from jaxref.running.devices import Devices
    from jaxref.running.executor import Executor

ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="A folder, a GGUF file, owner/repo or owner/repo:file.gguf.")
]
TextArgument = Annotated[
    str, Argument(metavar="TEXT", help="A text file, token ids in a .npy file, or - for standard input.")
]

CORPUS_HELP = "Text, JSON, CSV, Parquet, Arrow or .npy files, folders of them, or - for standard input."


def _column(flag: str, holds: str, default: str) -> Any:
    return Option(flag, metavar="NAME", help=f"The column that holds {holds}.  [default: {default}]")


FormatOption = Annotated[Format, Option("--format", help="How to read the files. text reads any file as prose.")]
FieldOption = Annotated[str | None, _column("--field", "running text", "text")]
PromptFieldOption = Annotated[str | None, _column("--prompt-field", "a prompt", "prompt")]
AnswerFieldOption = Annotated[str | None, _column("--answer-field", "its answer", "answer or completion")]
MessagesFieldOption = Annotated[str | None, _column("--messages-field", "a conversation", "messages or conversations")]
ChoicesFieldOption = Annotated[str | None, _column("--choices-field", "a question's choices", "choices")]
LabelFieldOption = Annotated[str | None, _column("--label-field", "the right choice", "label or answer")]
IdFieldOption = Annotated[str | None, _column("--id-field", "a record's id", "id")]
SkillOption = Annotated[Path | None, Option("--skill", metavar="DIR", help="Add a skill that jaxref-bake made.")]
AdapterOption = Annotated[
    str | None, Option("--adapter", metavar="NAME", help="Add a PEFT LoRA: a folder or a hub id.")
]
DrafterOption = Annotated[
    str | None, Option("--drafter", metavar="NAME", help="A separate drafter: EAGLE-3, or a Gemma 4 assistant.")
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key of the model's config or GGUF metadata. May be repeated."),
]
IgnoreKeyOption = Annotated[
    list[str] | None,
    Option("--ignore-key", metavar="KEY", help="Read the model as if it lacked this key. May be repeated."),
]
BosOption = Annotated[
    bool | None,
    Option("--bos/--no-bos", help="Open text with the BOS token, or not.  [default: as the tokenizer does]"),
]
NewFolderOption = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write: a new or empty one.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
TokenizerOption = Annotated[
    str | None, Option("--tokenizer", metavar="NAME", help="Use the tokenizer of this tokenizer.json or other model.")
]
EncodingOption = Annotated[
    str | None, Option("--encoding", metavar="NAME", help="The text's encoding, if it is not UTF-8, UTF-16 or UTF-32.")
]
RawOption = Annotated[bool, Option("--raw", help="Keep the text's byte-order mark and line ends.")]
BudgetOption = Annotated[
    str | None,
    Option("--cache-budget", metavar="SIZE", help="Tensor data to keep in memory, such as 2GiB; the rest is streamed."),
]

# The flags list the usual modes by name, and their parser lets the others through to `Arithmetic`.
if TYPE_CHECKING:
    ActivationsName = str
    KVName = str
else:
    ActivationsName, KVName = Literal[*Activations], Literal[*KVStorage]


def mode_option(flag: str, meaning: str, usual: Iterable[str]) -> Any:
    return Option(flag, parser=str, metavar="MODE", help=f"{meaning}: {', '.join(usual)}, and others.")


ActivationsOption = Annotated[ActivationsName, mode_option("--activations", "Round what matrices read", Activations)]
KVOption = Annotated[KVName, mode_option("--kv", "Round keys and values, or each as in q8_0,q4_0", KVStorage)]
StateOption = Annotated[StateStorage, Option("--state", help="Round recurrent memories after each token.")]

WindowOption = Annotated[int, Option("--window", help="Tokens in a window.")]
StrideOption = Annotated[int | None, Option("--stride", help="Start a window every so many tokens.")]
MaxWindowsOption = Annotated[int | None, Option("--max-windows", help="Score only the first so many windows.")]
ProtocolOption = Annotated[Protocol, Option("--protocol", help="How the text is tokenised, cut and scored.")]

DtypeOption = Annotated[Dtype | None, Option("--dtype", help="[default: float64, and float32 on a TPU]")]
ProductOption = Annotated[
    Literal["auto", "native", "residues"] | None,
    Option("--product", help="Make float64 products natively, or from int8 residues.  [default: auto, the faster]"),
]
BatchOption = Annotated[
    int | None, Option("--batch", min=1, help="Windows at once on each device.  [default: what fits]")
]
DevicesOption = Annotated[int | None, Option("--devices", help="Use so many of each host's devices.  [default: all]")]
ShardOption = Annotated[bool, Option("--shard-weights", help="Give each device a share of the weights, not a copy.")]


@dataclass(frozen=True)
class ModelFlags:
    """What says which model a command runs."""

    model: ModelArgument
    skill: SkillOption = None
    adapter: AdapterOption = None
    overrides: SetOption = None
    ignore_keys: IgnoreKeyOption = None
    tokenizer: TokenizerOption = None
    bos: BosOption = None
    cache_budget: BudgetOption = None

    def protect(self, outputs: list[Path], **inputs: Any) -> None:
        from jaxref.corpus.input_files import protect_inputs

        protect_inputs(outputs, self.model, tokenizer=self.tokenizer, skill=self.skill, adapter=self.adapter, **inputs)

    def open(self, devices: "Devices | None" = None, **opening: Any) -> tuple["Executor", "Encoder"]:
        from jaxref.corpus.encoder import Encoder
        from jaxref.loading.opening import open_checkpoint
        from jaxref.running.budget import parse_bytes
        from jaxref.running.devices import ONE_DEVICE

        budget = None if self.cache_budget is None else parse_bytes(self.cache_budget)
        overrides, ignored = overrides_of(self.overrides), sorted(self.ignore_keys or ())
        checkpoint = open_checkpoint(
            self.model, overrides=overrides, ignore_keys=ignored, skill=self.skill, adapter=self.adapter, **opening
        )
        return (devices or ONE_DEVICE).executor(checkpoint, budget), Encoder(checkpoint, self.tokenizer, self.bos)


def roundings(
    activations: ActivationsOption = Activations.EXACT,
    kv: KVOption = KVStorage.EXACT,
    state: StateOption = StateStorage.EXACT,
) -> Arithmetic:
    return Arithmetic(activations, kv, state)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Puts flags in place of each parameter that stands for a group of them: a ModelFlags, or an Arithmetic."""
    own, flags = inspect.signature(command).parameters, list[inspect.Parameter]()
    groups = {name: roundings for name in own if own[name].annotation is Arithmetic}
    groups |= {name: own[name].annotation for name in own if is_dataclass(own[name].annotation) and name not in groups}
    for name, parameter in own.items():
        flags += inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{flag: given.pop(flag) for flag in inspect.signature(group).parameters})
        command(**given)

    gathered.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    return gathered


def with_product(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--product`, which holds for all that the command computes."""

    @functools.wraps(command)
    def chosen(product: Any = None, **given: Any) -> None:
        with jaxref.products(product) if product else contextlib.nullcontext():  # which would import JAX
            command(**given)

    flag = inspect.Parameter("product", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ProductOption)
    chosen.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), flag])  # type: ignore[attr-defined]
    return chosen


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    """The values of `--set` by their keys. Each is JSON if it can be read so, and otherwise a string."""
    overrides: dict[str, Any] = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not key or not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        value = _value_of(key, text)
        if overrides.setdefault(key, value) != value:
            raise InputError(f"--set gives {key!r} two values")
    return dict(sorted(overrides.items()))  # so that the order of the flags does not make another model


def _value_of(key: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        return text
    except (ValueError, RecursionError):
        raise InputError(f"--set gives {key!r} a value that is too long or nested too deeply") from None
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise InputError(f"--set gives {key!r} a number that is not finite") from None
    return value
