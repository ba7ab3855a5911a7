"""Predicting tokens of the vocabulary: the parts that pretraining and instruction tuning share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.core.forward import Outputs, Request
from truestep.core.messages import plural, warn
from truestep.tasks.hints import Tensor
from truestep.tasks.parts.head import TaskHead
from truestep.tasks.parts.loss import TokenLoss
from truestep.tasks.parts.scorer import Scorer

LARGEST_EXPONENT = 700  # `math.exp` overflows just above it.
PROMPTS_AT_ONCE = 256  # Enough to sort into batches of like length.


@dataclass(frozen=True)
class CausalHead(TaskHead):
    auto_class: str = "AutoModelForCausalLM"
    description: str = "a causal language model"
    vocabulary: bool = True
    causal: bool = True


class VocabularyLoss(TokenLoss):
    """The cross-entropy of one target token at each position read, averaged over the global batch's targets."""

    request = Request(("vocabulary_loss",))

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": outputs.vocabulary_loss}


class Perplexity(Scorer):
    names = ("perplexity",)

    def metrics(self, outcomes: Sequence[Any], loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(loss, LARGEST_EXPONENT))}


def warn_if_cut_off(answers: int, limit: int | None) -> None:
    if answers:
        length = "the limit on" if limit is None else limit
        warn(f"{plural(answers, 'answer')} cut off at {length} tokens (--max-new-tokens) or at the model's length.")


def predicts_next_token(config: Any, class_name: str) -> bool:
    """Tell whether a stock class is a causal language model. FlauBERT's and XLM's LMHeadModel are usually masked."""
    if class_name.endswith("ForConditionalGeneration"):  # A decoder with a tower, unless it has an encoder for text.
        return hasattr(config, "text_config") and not config.is_encoder_decoder
    if not class_name.endswith(("LMHeadModel", "Decoder")):
        return class_name.endswith("ForCausalLM")
    from transformers.models.auto import modeling_auto

    if class_name.endswith("Decoder"):
        return class_name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    is_masked = class_name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()
    return not is_masked or getattr(config, "causal", False)
