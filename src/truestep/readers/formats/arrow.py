"""Rows of Parquet files and of `datasets`, with names for their classes' indices."""

import json
from collections.abc import Iterator
from typing import Any

from truestep.core.errors import InputError, first_line, require
from truestep.readers.formats.cells import TOO_LONG, quote
from truestep.readers.formats.files import File

_ROWS_AT_ONCE, _PICTURES_AT_ONCE = 1000, 16
_BYTES, _LARGER_FILES = ("BYTE_ARRAY", "NONE"), 16  # A picture's file may be so many times larger than a text.


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    features = dataset.features.to_dict() if dataset.features else {}
    classes, rows = _classes_in(features), dataset.with_format(None)
    if "'_type': 'Image'" in str(features):  # As they are stored, and not decoded in every pass.
        rows = (row for batch in dataset.with_format("arrow").iter(_PICTURES_AT_ONCE) for row in batch.to_pylist())
    return (_named(row, classes) for row in rows)


def parquet_rows(file: File, limit: float, class_names: bool) -> Iterator[dict[str, Any]]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with file.binary() as stream:
        try:
            reader = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            binary = {one.path for one in reader.schema if (one.physical_type, one.converted_type) == _BYTES}
            for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
                for column in map(group.column, range(group.num_columns)):
                    # Only the total size is known before it is unpacked. A character has up to four bytes.
                    most = 4 * limit * (_LARGER_FILES if column.path_in_schema in binary else 1)
                    if column.total_uncompressed_size > most * (column.num_values + 1):
                        raise InputError(f"{file.name}, column {quote(column.path_in_schema)}: {TOO_LONG}")
            written = json.loads((reader.schema_arrow.metadata or {}).get(b"huggingface", "{}")) if class_names else {}
            classes = _classes_in(written.get("info", {}).get("features"))
            for batch in reader.iter_batches(_PICTURES_AT_ONCE if binary else _ROWS_AT_ONCE):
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
