"""Records from Parquet and Arrow files, a few rows at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxref.errors import InputError

PARQUET_MAGIC, FILE_MAGIC, STREAM_MAGIC = b"PAR1\x15", b"ARROW1\x00", b"\xff\xff\xff\xff"
ROWS_AT_ONCE = 64
BUFFER_BYTES = 1 << 20


def arrow_records(file: IO[bytes], name: str, parquet: bool, wanted: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    """Columns that are not `wanted` may hold images, so they are not decoded, and stand as None."""
    import pyarrow  # slow to import
    import pyarrow.parquet

    try:
        if parquet:
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
            names = reader.schema_arrow.names
            batches = reader.iter_batches(ROWS_AT_ONCE, columns=list(filter(wanted, names)), use_threads=False)
        else:
            indexed = file.read(len(FILE_MAGIC)) == FILE_MAGIC
            file.seek(0)
            reader = pyarrow.ipc.open_file(file) if indexed else pyarrow.ipc.open_stream(file)
            names = reader.schema.names
            whole = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
            batches = (batch.select(list(filter(wanted, names))) for batch in whole)
        if twice := [column for column in filter(wanted, names) if names.count(column) > 1]:
            raise ValueError(f"it has two columns named {twice[0]!r}")
        for batch in batches:
            batch.validate(full=True)
            parts = (batch.slice(start, ROWS_AT_ONCE) for start in range(0, len(batch), ROWS_AT_ONCE))
            for row in itertools.chain.from_iterable(part.to_pylist() for part in parts):
                yield dict.fromkeys(names) | _without_nulls(row)
        if not parquet and not indexed and file.read(1):
            raise ValueError("more bytes follow its stream")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{name} is not a usable {'Parquet' if parquet else 'Arrow'} file: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A column gives every row the keys that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
