"""From a text to the tokens whose states are pooled, and from those states to a vector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import tee
from typing import Any

import numpy as np

from truestep.core.examples import Example, Tokens
from truestep.data.tokens.tokenise import tokenise
from truestep.tasks.embedding.sentence_files import Encoding
from truestep.tasks.hints import Tensor

Role = str | None  # The name of a text's prompt, or None for the model's default.


class Pooling:
    """Only the positions that it reads leave the model, so with one token the last block skips the others."""

    def __init__(self, encoding: Encoding, tokenizer: Any) -> None:
        self.encoding, self.tokenizer = encoding, tokenizer
        self._unpooled: dict[Role, int] = {}

    def sequences(self, texts: Iterable[tuple[str, Role]], max_length: int | None) -> Iterator[tuple[Tokens, bool]]:
        """Each text's tokens after its prompt, and whether some were cut off."""
        texts, again = tee(texts)
        sequences = tokenise((self._prompted(text, role) for text, role in texts), self.tokenizer, max_length)
        for (tokens, cut), (_, role) in zip(sequences, again, strict=True):
            positions = np.arange(min(self._prompt_length(role), len(tokens.ids) - 1), len(tokens.ids))
            read = {"cls": positions[:1], "lasttoken": positions[-1:]}.get(self.encoding.pooling, positions)
            yield tokens._replace(read=read), cut

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        reads: list[Any] = [tokens.read for example in examples for tokens in example.sequences]
        counts, positions = np.array([len(read) for read in reads]), np.concatenate(reads, dtype=np.float32)
        return {"counts": counts, "owners": np.repeat(np.arange(len(reads)), counts), "positions": positions}

    def pool(self, states: Tensor, batch: Mapping[str, Tensor], to_compare: bool = True) -> Tensor:
        """Make a vector for each sequence. Those `to_compare` by cosines have unit length, whatever the model's own."""
        from torch.nn.functional import normalize

        empty, owners = states.new_zeros(len(batch["counts"]), states.shape[1]), batch["owners"]
        mode, sizes = self.encoding.pooling, batch["counts"][:, None]
        if mode == "max":
            pooled = empty.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax", include_self=False)
        elif mode == "weightedmean":
            weights = batch["positions"][:, None] + 1
            pooled = empty.index_add(0, owners, states * weights)
            sizes = weights.new_zeros(sizes.shape).index_add(0, owners, weights)
        else:
            pooled = empty.index_add(0, owners, states)
        if self.encoding.normalize or (to_compare and self.encoding.similarity == "cosine"):
            return normalize(pooled)
        return pooled / sizes.clamp(min=1) ** {"max": 0, "mean_sqrt_len_tokens": 0.5}.get(mode, 1)

    def vectors(self, states: Tensor, examples: Sequence[Example]) -> Tensor:
        from truestep.core.devices import upload

        batch = {name: upload(array, states.device) for name, array in self.collate(examples).items()}
        return self.pool(states, batch, examples[0].target is not None)

    def _prompted(self, text: str, role: Role) -> tuple[str]:
        text = self.encoding.prompt(role) + text
        return (text.lower() if self.encoding.lower_case else text,)

    def _prompt_length(self, role: Role) -> int:
        """The tokens at the start that are not pooled."""
        if self.encoding.include_prompt or not self.encoding.prompt(role):
            return 0
        if role not in self._unpooled:
            ((tokens, _),) = tokenise([self._prompted("", role)], self.tokenizer, None)
            self._unpooled[role] = len(tokens.ids) - (tokens.ids[-1] in self.tokenizer.all_special_ids)
        return self._unpooled[role]
