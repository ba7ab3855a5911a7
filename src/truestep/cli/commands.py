"""Each command: its flags, and the function that they go to. That is imported only once the flags are good."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from truestep.cli import summary
from truestep.cli.flags import Parser
from truestep.core.messages import is_main_process, plural
from truestep.core.settings import Settings
from truestep.jobs.launch import launch
from truestep.jobs.settings import JOBS, VerifySettings
from truestep.models.settings import GenerationSettings, ModelSettings
from truestep.runs.files import to_json
from truestep.serving.scoring import evaluate
from truestep.serving.settings import BenchSettings, EvaluationSettings, SearchSettings
from truestep.tasks.table import TaskColumns

Given = dict[str, Any]
Argument = Callable[[Parser], object]
PICKLE_FLAG = "pickles_allowed"  # Where --allow-pickle goes in a command that has no such setting.


class Command(NamedTuple):
    summary: str
    usage: str
    run: Callable[..., int | None]  # Takes the arguments and the groups by keyword, and may return an exit status.
    arguments: list[Argument]
    groups: Mapping[str, type[Settings]] = {}

    def declare(self, parser: Parser) -> None:
        for add in self.arguments:
            add(parser)
        for group in self.groups.values():
            parser.add_settings(group)

    def __call__(self, given: Given) -> int:
        for keyword, group in self.groups.items():
            given[keyword] = group.parse({name: given.pop(name) for name in group.names() if name in given})
        return self.run(**given) or 0


def _argument(name: str, text: str, metavar: str | None = None, **options: Any) -> Argument:
    options |= {"metavar": metavar} if metavar else {}
    return lambda parser: parser.add_argument(name, help=text, **options)


def _call(function: str, /, **given: Any) -> Any:
    return pkgutil.resolve_name(f"truestep.{function}")(**given)


def _run_job(job: str, /, config: str | None, **given: Any) -> None:
    if (result := launch(JOBS[job].gather(given, config))).complete and is_main_process():
        print(summary.of_run(result))


def _verify(config: str | None, **given: Any) -> int:
    checks = launch(VerifySettings.gather(given, config))
    if is_main_process():
        print(summary.of_checks(checks))
    return int(not all(check.passes for check in checks))


def _evaluate(as_json: bool, model: str, file: str, **given: Any) -> None:
    scores = evaluate(model, file, **given)
    print(to_json(scores) if as_json else summary.of_evaluation(scores))


def _predict(**given: Any) -> None:
    print(f"Wrote {plural(_call('serving.predict:predict', **given), 'prediction')} to {given['out']}.")


def _job(job: str, text: str, usage: str, *own: str) -> Command:
    first = ("model", "train", "eval", "out", "epochs", "batch_size", "lr", *own, "resume")
    arguments = [_CONFIG, lambda parser: parser.add_settings(JOBS[job], first)]
    return Command(text, f"--model M {usage} [--out DIR] [options]", partial(_run_job, job), arguments)


_CONFIG = _argument("--config", "Settings in YAML, such as a run's config.yaml. Flags win.", "FILE")
_ANY_MODEL = "A run's folder or its model/, an exported folder, or a name on the hub."
_MODEL = _argument("model", _ANY_MODEL, "MODEL")
_JSON = _argument("--json", "Print the result as JSON.", action="store_true", dest="as_json")
_PICKLE = _argument("--allow-pickle", ModelSettings.rules("allow_pickle").help, action="store_true", dest=PICKLE_FLAG)
_DEVICE = _argument("--device", "cpu, cuda, cuda:N or mps. [auto]", default="auto")
_FILE = _argument("file", "The rows to run it on.", "FILE")

_DEMO = [
    _argument("--out", "The run folder. [runs/demo]", "DIR"),
    _argument("--model", "Another model to start from, such as a local folder."),
    _PICKLE,
]
_PREDICT = [
    _argument("--out", "The .csv, .tsv or .jsonl file to write.", "FILE", required=True),
    _argument("--probabilities", "Add each label's probability.", action="store_true"),
    _argument("--min-confidence", "Leave a row unanswered if its confidence is below this.", "X", type=float),
]
_INSPECT = [
    _argument("file", "The file to read.", "FILE"),
    _argument("--model", "Also show the rows as this model's tokens."),
    _argument("--chat-template", "With --model, as in finetune.", "FILE"),
    _argument("--max-image-size", "With --model, as in finetune.", "N", type=int),
    _JSON,
]
_EXPORT = [
    _argument("--format", "dense is for stock transformers.", choices=("dense", "onnx"), required=True),
    _argument("--int8", "Quantize the ONNX model's weights.", action="store_true"),
    _argument("--out", "The folder to write.", "DIR", required=True),
]
_SWEEP = [
    _argument("file", "A file with `job`, `base` and `grid`.", "SWEEP.yaml"),
    _argument("--out", "The folder for the runs and the report.", "DIR", required=True),
    _PICKLE,
]

COMMANDS = {
    "demo": Command(
        "Fine-tune a small model on sample tickets.", "[--out DIR]", partial(_call, "jobs.demo:demo"), _DEMO
    ),
    "finetune": _job(
        "finetune",
        "Fine-tune a model on labelled rows.",
        "(--train F [--eval F...] | --glue TASK --data DIR)",
        "max_length",
        "lora_rank",
    ),
    "pretrain": _job(
        "pretrain",
        "Pretrain a language model on text.",
        "--train F... --objective causal|masked",
        "max_length",
        "from_scratch",
    ),
    "compress": _job(
        "compress",
        "Shrink a model or its attention, and train its accuracy back.",
        "--train F [--eval F] --keep 0.25",
        "keep",
        "max_length",
    ),
    "verify": Command(
        "Check that an update is the whole batch's, on your model, data and hardware.",
        "--model M --train F [finetune's options]",
        _verify,
        [_CONFIG, lambda parser: parser.add_settings(VerifySettings, ("model", "train"))],
    ),
    "evaluate": Command(
        "Score a model on a labelled file.",
        "MODEL FILE [options]",
        _evaluate,
        [_MODEL, _FILE, _JSON, lambda parser: parser.add_settings(EvaluationSettings)],
    ),
    "predict": Command(
        "Write a model's answer for each row.",
        "MODEL FILE --out FILE [options]",
        _predict,
        [_MODEL, _FILE, *_PREDICT, _DEVICE, _PICKLE],
        {"columns": TaskColumns, "generation": GenerationSettings, "search": SearchSettings},
    ),
    "inspect": Command(
        "Show how a file is read.",
        "FILE [options]",
        partial(_call, "jobs.inspect:inspect"),
        _INSPECT,
        {"columns": TaskColumns},
    ),
    "export": Command(
        "Convert a model for serving.",
        "MODEL --format dense|onnx [--int8] --out DIR",
        partial(_call, "serving.export:export"),
        [_MODEL, *_EXPORT, _PICKLE],
    ),
    "bench": Command(
        "Measure models' latency and memory.",
        "MODEL... [options]",
        partial(_call, "serving.bench:bench"),
        [_argument("models", _ANY_MODEL, "MODEL", nargs="+"), _JSON, _PICKLE],
        {"settings": BenchSettings},
    ),
    "sweep": Command(
        "Run a grid of settings, and compare them.",
        "SWEEP.yaml --out DIR",
        lambda **given: int(not _call("jobs.sweep:sweep", **given)),
        _SWEEP,
    ),
    "report": Command(
        "Write the report of one run, or compare several.",
        "RUN... [--out FILE.html]",
        lambda **given: print(_call("jobs.report:report", **given)),
        [_argument("runs", "Run folders.", "RUN", nargs="+"), _argument("--out", "The page to write.", "FILE.html")],
    ),
}
