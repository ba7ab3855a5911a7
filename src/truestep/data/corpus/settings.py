"""Which text to pretrain on, and with which objective."""

from typing import Literal

from truestep.core.errors import InputError
from truestep.core.settings import Source, setting
from truestep.data.settings import MixSettings

MASK_RATE = 0.15


class CorpusSettings(MixSettings, title="corpus"):
    train: tuple[Source, ...] = setting(
        (), "Text files, tables or folders of them. A text file is one document, and so is a row.", metavar="FILE"
    )
    eval: tuple[Source, ...] = setting((), "Corpora to evaluate on. The first decides the best model.", metavar="FILE")
    test: Source = setting(None, "A corpus that is scored once, at the end.", metavar="FILE")
    objective: Literal["causal", "masked"] | None = setting(
        None, "Predict each next token, as GPT does, or hidden tokens, as BERT does. Follows the model if not given."
    )
    from_scratch: bool = setting(False, "Take the model's config and tokenizer, but start from random weights.")
    text: tuple[str, ...] = setting((), "The column with a table's documents. Inferred if not given.", metavar="COL")
    encoding: str | None = setting(None, "The files' text encoding, such as cp1252. Detected if not given.")
    group: Literal["document", "none"] = setting("document", "Hold out whole documents, or single sequences.")
    max_length: int | None = setting(
        None,
        "The length that documents are cut into. The smaller of 512 and the model's limit if not given.",
        at_least=2,
    )
    holdout: float | None = setting(
        None,
        "Without --eval, the share of sequences to evaluate on: 0.1 if not given, at most 2,000; 0 for none.",
        at_least=0,
        below=1,
    )
    mask_rate: float = setting(MASK_RATE, "The share to predict.", above=0, at_most=1, needs=("objective", "masked"))

    def check(self) -> None:
        if not self.train:
            raise InputError("there is nothing to train on. Give --train with text files, tables or folders.")
        if len(self.text) > 1:
            raise InputError(f"--text takes one column for a corpus; got {len(self.text)}.")
        if self.holdout and self.eval:
            raise InputError("--holdout has no effect when there is an evaluation file; leave it out.")
