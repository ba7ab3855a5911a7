"""Rows of Parquet files and of `datasets`, with names for their classes' indices."""

import json
from collections.abc import Iterator
from typing import Any

from truestep.core.errors import InputError, first_line, require
from truestep.readers.formats.cells import TOO_LONG, quote
from truestep.readers.formats.files import File

_ROWS_AT_ONCE = 1000


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    classes = _classes_in(dataset.features.to_dict() if dataset.features else {})
    return (_named(row, classes) for row in dataset.with_format(None))


def parquet_rows(file: File, limit: float, class_names: bool) -> Iterator[dict[str, Any]]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with file.binary() as stream:
        try:
            reader = parquet.ParquetFile(stream)
            for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
                for column in map(group.column, range(group.num_columns)):
                    # Only the total size is known before it is unpacked. A character has up to four bytes.
                    if column.total_uncompressed_size > 4 * limit * (column.num_values + 1):
                        raise InputError(f"{file.name}, column {quote(column.path_in_schema)}: {TOO_LONG}")
            written = json.loads((reader.schema_arrow.metadata or {}).get(b"huggingface", "{}")) if class_names else {}
            classes = _classes_in(written.get("info", {}).get("features"))
            for batch in reader.iter_batches(_ROWS_AT_ONCE):
                yield from (_named(row, classes) for row in batch.to_pylist())
        except (arrow.ArrowException, json.JSONDecodeError) as error:
            raise InputError(f"{file.name} cannot be read as Parquet: {first_line(error)}") from error


def _classes_in(feature: Any) -> Any:
    """Reduce a description of features to a list of names, or to a dict of those fields that have any."""
    if isinstance(feature, list):
        return _classes_in(feature[0]) if feature else None
    if not isinstance(feature, dict):
        return None
    if isinstance(feature.get("_type"), str):
        return feature.get("names") if feature["_type"] == "ClassLabel" else _classes_in(feature.get("feature"))
    return {name: found for name, inner in feature.items() if (found := _classes_in(inner))}


def _named(value: Any, classes: Any) -> Any:
    """Put names in place of indices. -1 is the mark for no label."""
    if not classes or value is None:
        return value
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    if isinstance(value, dict) and isinstance(classes, dict):
        return value | {name: _named(value[name], inner) for name, inner in classes.items() if name in value}
    if isinstance(value, int) and isinstance(classes, list) and value < len(classes):
        return classes[value] if value >= 0 else None
    return value
