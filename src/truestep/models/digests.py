"""Digests by which a model is recognised later. They follow its tensors' names and values, and not its files."""

import hashlib
import json
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from truestep.core.weights import HALF, bytes_of
from truestep.models.adapter_folder import adapter_config, is_adapter
from truestep.models.sources import read_config_file, reading, tensors_in, weight_files
from truestep.runs.migrate import is_digest_of_files

_AT_ONCE = 2**22  # Elements that are upcast.
_INCIDENTAL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype")
_ADAPTER_SCALE = ("lora_alpha", "alpha_pattern", "use_rslora")


def weights_digest(name: str) -> str:
    """Digest a model's weights, alike for any shards and for a half type and its fp32 copy."""
    with reading(name, "weights"):
        entries = [one for path in weight_files(name) for one in _checksums(path.absolute(), _version_of(path))]
        scale = [adapter_config(name).get(key) for key in _ADAPTER_SCALE] if is_adapter(name) else []
    return hashlib.sha256(json.dumps([sorted(entries), scale]).encode()).hexdigest()[:16]


def has_weights(name: str, digest: str | None) -> bool:
    """Tell whether a model still has the weights that a stored digest was taken of."""
    return is_digest_of_files(digest, weight_files(name)) or digest == weights_digest(name)


def config_digest(name: str) -> str:
    """Digest the file itself, since what transformers makes of it changes with its version."""

    def kept(values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: kept(value) for key, value in values.items() if key not in _INCIDENTAL}

    return hashlib.sha256(json.dumps(kept(read_config_file(name)), sort_keys=True).encode()).hexdigest()[:16]


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=256)  # A run asks several times, and a large model takes a minute.
def _checksums(path: Path, version: tuple[int, ...]) -> list[tuple[str, int, int]]:
    entries = []
    for name, tensor in tensors_in(path):
        checksum = 0
        for values in tensor.reshape(-1).split(_AT_ONCE) if tensor.numel() else ():
            checksum = zlib.crc32(bytes_of(values.float() if values.dtype in HALF else values), checksum)
        entries.append((name, tensor.numel(), checksum))
    return entries
