"""The model that a saved one is measured against: how a run notes it, and how `evaluate` finds it again."""

from pathlib import Path

from truestep.core.errors import InputError
from truestep.core.examples import Examples
from truestep.core.messages import say
from truestep.core.pictures import first_pictured
from truestep.models.digests import has_weights, weights_digest
from truestep.models.embedded import EmbeddedTokens
from truestep.models.loading import Pretrained
from truestep.models.saving import SCHEMA_FILE
from truestep.serving.opening import open_model, runner_for
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator
from truestep.training.reference import Referenced


def describe_reference(start: Pretrained) -> dict[str, str | None]:
    """Note the starting model, for the schema's options."""
    name = str(Path(start.name).resolve()) if Path(start.name).is_dir() else start.name
    return {"reference": name, "reference_weights": weights_digest(start.name), "reference_quantize": start.quantize}


def with_references(examples: Examples, task: Task, model: Pretrained, device: str) -> Examples:
    if task.reference is None:
        return examples
    reference = _find_reference(task, model)
    network, referenced = open_model(reference, task, device), Referenced(examples, task.reference)
    EmbeddedTokens(network, task.tokenizer).check(examples, "the rows")
    runner = runner_for(
        network, [examples[0], *first_pictured(examples)]
    )  # How the model executes is said when its own turn comes.
    referenced.fill(TaskEvaluator(runner, task), range(len(examples)))
    return referenced


def _find_reference(task: Task, model: Pretrained) -> Pretrained:
    if (name := task.schema.options.get("reference")) is None:
        say(f"{model.name} has not been trained on pairs, so it is its own reference and every margin is 0.")
        return model
    try:
        reference = Pretrained(name)
        if not has_weights(reference.name, task.schema.options.get("reference_weights")):
            raise InputError("Its weights have changed since.")
    except InputError as error:
        raise InputError(
            f"the scores of {model.name} compare it with {name}, which it started from. {error} "
            f'If that model is elsewhere now, write its place as "reference" in {Path(model.name, SCHEMA_FILE)}.'
        ) from None
    # In 4 bits if the run had it so, or the rounding would count as something learnt.
    reference.quantize = task.schema.options.get("reference_quantize")
    say(f"The reference is {name}.")
    return reference
