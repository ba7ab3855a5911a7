"""The tasks by name. The masked objective is not here, because it needs a tokenizer as well as a schema."""

from truestep.objectives.classification import Classification
from truestep.objectives.language import CausalLanguageModel
from truestep.objectives.multilabel import MultiLabel
from truestep.objectives.multiple_choice import MultipleChoice
from truestep.objectives.regression import Regression
from truestep.objectives.tagging import Tagging
from truestep.objectives.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": MultiLabel,
    "regression": Regression,
    "multiple-choice": MultipleChoice,
    "tokens": Tagging,
    "chat": CausalLanguageModel,
    "causal": CausalLanguageModel,
}
