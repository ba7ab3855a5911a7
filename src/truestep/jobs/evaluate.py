"""`truestep evaluate`: a saved model's scores on a labelled file."""

from typing import Any

from truestep.core.settings import Source
from truestep.data.encode import encode
from truestep.data.settings import ColumnSettings
from truestep.data.splits import read_labelled
from truestep.jobs.predictor import Predictor
from truestep.training import evaluation


def evaluate(model: str, file: Source, columns: ColumnSettings, device: str = "auto") -> dict[str, Any]:
    """The number of examples, the metrics, and for tasks with classes their table and the majority-class baseline."""
    predictor = Predictor(model, device)
    records = read_labelled(file, predictor.schema, columns)
    examples = encode(records, predictor.schema, predictor.tokenizer, name=str(file))
    metrics, outcomes = evaluation.evaluate(examples, predictor.task, predictor.runner([examples[0]]))
    analysis = predictor.task.analysis(outcomes)
    return {"examples": len(examples), "metrics": metrics} | {
        key: analysis[key] for key in ("baseline", "classes") if key in analysis
    }
