"""GPT's objective: predict each next token of a corpus."""

from typing import Any

from truestep.core.examples import Schema, Usage
from truestep.tasks.language import CausalHead, Perplexity, VocabularyLoss, predicts_next_token
from truestep.tasks.parts.head import TokenStock
from truestep.tasks.task import Task


class CausalStock(TokenStock):
    shift = 1

    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        return Schema(self.schema.task) if predicts_next_token(config, class_name) else None


TASK = Task(
    name="causal",
    head=CausalHead(),
    objective=VocabularyLoss(),
    scorer=Perplexity(),
    stock=CausalStock(),
    row_task="chat",
    usage=Usage("text-generation", '"The start of a text"', predicts_files=False),
)
