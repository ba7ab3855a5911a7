"""A model's weights as views of their files. The system reads a page when it is first used, and can drop it again.

So every process can build the whole model, and only the part that it keeps ever takes its memory.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

from truestep.runs.files import writing

_SMALL = 2**20  # Bytes.


@contextmanager
def spilled_to(folder: Path) -> Iterator[None]:
    """Weights that no file has as they are, such as new ones or joined experts, get a nameless file each."""

    def spill(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        is_mapped = not weight.is_cpu or not weight.untyped_storage().resizable()
        if not is_mapped and weight.nbytes >= _SMALL:
            with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
                # Written first, so that a full disk is an error here and no signal later.
                file.write(weight.detach().contiguous().view(torch.uint8).numpy().data)
                mapped = np.memmap(file, np.uint8, "r+")
            weight.data = torch.from_numpy(mapped).view(weight.dtype).view(weight.shape)

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with nn.modules.module.register_module_parameter_registration_hook(spill):
        yield
