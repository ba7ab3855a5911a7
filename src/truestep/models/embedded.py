"""A tokenizer may know tokens that its model has no embedding for, as Gemma 3's does. Only using one is a fault."""

from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Examples
from truestep.data.corpus.sequences import Corpus
from truestep.models.architectures import sees_only_pictures


def embedded_tokens(model: Any) -> int:
    """An ONNX graph does not show its table, so there the config tells."""
    return getattr(model.get_input_embeddings(), "num_embeddings", None) or model.config.get_text_config().vocab_size


class EmbeddedTokens:
    """Refuses data with a token beyond the model's embeddings. It reads nothing where the tokenizer has none."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        has_words = not sees_only_pictures(model.config)
        self.count, self.tokenizer = embedded_tokens(model) if has_words else 0, tokenizer
        self.are_all = not has_words or len(tokenizer) <= self.count

    def check(self, examples: Examples, name: str) -> None:
        for row in range(0 if self.are_all else len(examples)):
            for sequence in examples[row].sequences:
                self.check_ids(sequence.ids, name)

    def check_corpus(self, corpus: Corpus, name: str) -> None:
        for ids in (corpus.tokens, np.array([*corpus.before, *corpus.after])):
            self.check_ids(ids, name)
        if not (self.are_all or corpus.is_causal):  # Masking may put in the mask token, or any ordinary one.
            special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
            drawn = {*range(self.count, len(self.tokenizer))} - (special - {self.tokenizer.mask_token_id})
            self.check_ids(np.array([*drawn]), f"{name}, once masked,")

    def check_ids(self, ids: Any, name: str) -> None:
        if not self.are_all and len(ids) and (highest := int(ids.max())) >= self.count:
            raise InputError(
                f'{name} holds the token "{self.tokenizer.convert_ids_to_tokens(highest)}", which the tokenizer knows '
                "and the model has no embedding for. Remove it from the data, or resize the model's embeddings."
            )
