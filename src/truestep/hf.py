"""transformers' `Trainer` and `Seq2SeqTrainer`, with truestep's exact, packed gradient. Change the import alone."""

from truestep.api.hf.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
