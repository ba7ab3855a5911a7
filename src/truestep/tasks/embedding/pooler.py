"""From a text's token states to its vector: the pooling, any dense layers, and the normalising."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from truestep.core.devices import upload
from truestep.core.errors import InputError
from truestep.core.examples import POOLER, Tokens
from truestep.models.loading import Pretrained
from truestep.tasks.embedding.sentence_files import Encoding, dense_paths

_WEIGHTS = "model.safetensors"


class Dense(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, activation: str) -> None:
        super().__init__(inputs, outputs, bias, device="meta")
        self.activation = getattr(nn, activation)()

    def forward(self, vectors: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(vectors.dtype)  # FSDP gathers them in half precision.
        return self.activation(F.linear(vectors, self.weight.to(vectors.dtype), bias))


class Pooler(nn.Module):
    """A part of the model, so that its layers train under any strategy. It computes in fp32."""

    def __init__(self, encoding: Encoding, pretrained: Pretrained) -> None:
        super().__init__()
        self.mode, self.normalize = encoding.pooling, encoding.normalize
        self.skips_prompts = not encoding.include_prompt and any(encoding.prompts.values())
        self.dense = nn.Sequential(*(Dense(*layer) for layer in encoding.dense))
        for layer, path in zip(self.dense, dense_paths(pretrained) if encoding.dense else (), strict=True):
            weights = {name.removeprefix("linear."): one.float() for name, one in pretrained.read_weights(path).items()}
            try:
                layer.load_state_dict(weights, assign=True)
            except RuntimeError:
                raise InputError(f"{pretrained.name}: the weights in {path} do not fit its config.json.") from None

    def forward(self, states: Tensor, sequences: Sequence[Tokens]) -> Tensor:
        """Take the states of the positions read, sequence after sequence."""
        reads = [np.zeros(1) if tokens.read is None else tokens.read for tokens in sequences]
        owners = upload(np.repeat(np.arange(len(reads)), list(map(len, reads))), states.device)
        empty = states.new_zeros(len(reads), states.shape[1])
        if self.mode == "max":
            return self._finish(
                empty.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax", include_self=False)
            )
        if (place := {"cls": 0, "lasttoken": -1}.get(self.mode)) is not None:
            reads = [read == read[place] for read in reads]
        weights = upload(np.concatenate(reads, dtype=np.float32), states.device)[:, None]
        weights = self._weights(weights) if place is None else weights
        sizes = weights.new_zeros(len(reads), 1).index_add(0, owners, weights)
        return self._finish(empty.index_add(0, owners, states * weights), sizes)

    def of_padded(self, states: Tensor, mask: Tensor) -> Tensor:
        """Do the same for a padded batch, as an exported graph gets it. `mask` marks the tokens to pool."""
        if self.mode == "max":
            return self._finish(states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1))
        if self.mode in ("cls", "lasttoken"):
            mask = mask * (mask.cumsum(1) == (1 if self.mode == "cls" else mask.sum(1, keepdim=True)))
        weights = (mask * self._weights(torch.ones_like(mask).cumsum(1) - 1.0))[..., None]
        return self._finish((states * weights).sum(1), weights.sum(1))

    def _weights(self, positions: Tensor) -> Tensor:
        return positions + 1 if self.mode == "weightedmean" else torch.ones_like(positions)

    def _finish(self, pooled: Tensor, sizes: Tensor | None = None) -> Tensor:
        if sizes is not None:
            pooled = pooled / (sizes.sqrt() if self.mode == "mean_sqrt_len_tokens" else sizes)
        with torch.autocast(pooled.device.type, enabled=False):
            vectors = self.dense(pooled)
        return F.normalize(vectors) if self.normalize else vectors


def save_dense(weights: Mapping[str, Tensor], folders: Sequence[Path]) -> None:
    """Write each dense layer into its module's folder. `weights` are the whole model's."""
    for place, folder in enumerate(folders):
        names = {f"linear.{leaf}": f"{POOLER}.dense.{place}.{leaf}" for leaf in ("weight", "bias")}
        own = {key: weights[name].detach().float().cpu().contiguous() for key, name in names.items() if name in weights}
        save_file(own, folder / _WEIGHTS, {"format": "pt"})
