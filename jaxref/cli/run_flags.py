"""The flags of the commands that take a corpus through a model, on some devices and hosts."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxref.cli import options
from jaxref.corpus.protocols import Format

if TYPE_CHECKING:
    from jaxref.corpus.formats import ReadOptions
    from jaxref.running.devices import Devices

LARGEST_ID = (1 << 31) - 1  # JAX numbers processes in 32 bits


@dataclass(frozen=True)
class DataFlags:
    """What says how the files are read."""

    format: options.FormatOption = Format.AUTO
    field: options.FieldOption = None
    prompt_field: options.PromptFieldOption = None
    answer_field: options.AnswerFieldOption = None
    messages_field: options.MessagesFieldOption = None
    choices_field: options.ChoicesFieldOption = None
    label_field: options.LabelFieldOption = None
    id_field: options.IdFieldOption = None
    encoding: options.EncodingOption = None
    raw: options.RawOption = False

    def reading(self, *, raw: bool = False, prompts: bool = False) -> "ReadOptions":
        from jaxref.corpus.columns import Columns, PromptColumns
        from jaxref.corpus.formats import ReadOptions

        named = (name for flag, name in vars(self).items() if flag.endswith("field"))
        return ReadOptions(self.format, (PromptColumns if prompts else Columns)(*named), self.encoding, self.raw or raw)


@dataclass(frozen=True)
class DeviceFlags:
    """What says where the work is done."""

    batch: Annotated[
        int | None, Option("--batch", min=1, help="Sequences at once on each device.  [default: what fits]")
    ] = None
    devices: options.DevicesOption = None
    shard_weights: options.ShardOption = False
    coordinator: Annotated[
        str | None, Option("--coordinator", metavar="HOST:PORT", help="Where process 0 of several listens.")
    ] = None
    processes: Annotated[
        int | None, Option("--processes", max=LARGEST_ID, help="How many processes share the run.")
    ] = None
    process_id: Annotated[
        int | None, Option("--process-id", min=0, max=LARGEST_ID, help="Which of them this is, from 0.")
    ] = None
    distributed: Annotated[bool, Option("--distributed", help="Let JAX find a TPU or Slurm cluster.")] = False

    def joined(self) -> AbstractContextManager[None]:
        from jaxref.evaluation.hosts import joined

        return joined(self.coordinator, self.processes, self.process_id, self.distributed)

    def chosen(self) -> "Devices":
        from jaxref.running.devices import Devices

        return Devices(self.devices, self.shard_weights)
