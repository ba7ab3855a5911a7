"""From a text to its tokens, with its prompt, and to those among them whose states are pooled."""

from collections.abc import Iterable, Iterator
from itertools import tee
from typing import Any

import numpy as np

from truestep.core.examples import Tokens
from truestep.data.tokens.tokenise import tokenise
from truestep.tasks.embedding.sentence_files import Encoding

Role = str | None  # The name of a text's prompt, or None for the model's default.


class Prompter:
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
