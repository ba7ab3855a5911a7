"""Each command: its flags, and the job that they go to."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from truestep.cli import summary
from truestep.cli.flags import Parser
from truestep.core.messages import is_main_process, plural
from truestep.core.settings import Settings
from truestep.jobs.launch import launch
from truestep.jobs.settings import JOBS
from truestep.models.settings import GenerationSettings, ModelSettings
from truestep.serving.settings import BenchSettings, LengthSettings
from truestep.tasks.table import TaskColumns

Given = dict[str, Any]
Group = TypeVar("Group", bound=Settings)
_MODEL = "A run's folder or its model/, an exported folder, or a name on the hub."
_COMMON = ("model", "train", "eval", "out", "epochs", "batch_size", "lr")
_FIRST_FLAGS = {
    "finetune": (*_COMMON, "max_length", "lora_rank", "resume"),
    "pretrain": (*_COMMON, "max_length", "from_scratch", "resume"),
    "compress": (*_COMMON, "keep", "max_length", "resume"),
}
PICKLE_FLAG = "pickles_allowed"  # Where --allow-pickle goes in a command that has no such setting.


class Command(NamedTuple):
    summary: str
    usage: str
    declare: Callable[[Parser], None]
    run: Callable[[Given], int | None]


def _json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def _pickle_flag(parser: Parser) -> None:
    text = ModelSettings.rules("allow_pickle").help
    parser.add_argument("--allow-pickle", action="store_true", dest=PICKLE_FLAG, help=text)


def _model_and_file(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("file", metavar="FILE", help="The rows to run it on.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps. [auto]")
    _pickle_flag(parser)
    parser.add_settings(TaskColumns)
    parser.add_settings(GenerationSettings)


def _take(group: type[Group], given: Given) -> Group:
    return group.parse({name: given.pop(name) for name in group.names() if name in given})


def _declare_job(job: str, parser: Parser) -> None:
    parser.add_argument("--config", metavar="FILE", help="Settings in YAML, such as a run's config.yaml. Flags win.")
    parser.add_settings(JOBS[job], _FIRST_FLAGS[job])


def _run_job(job: str, given: Given) -> None:
    config = given.pop("config")
    result = launch(JOBS[job].gather(given, config))
    if result.complete and is_main_process():
        print(summary.of_run(result))


def _declare_demo(parser: Parser) -> None:
    parser.add_argument("--out", metavar="DIR", help="The run folder. [runs/demo]")
    parser.add_argument("--model", help="Another model to start from, such as a local folder.")
    _pickle_flag(parser)


def _demo(given: Given) -> None:
    from truestep.jobs.demo import demo

    demo(**given)


def _declare_evaluate(parser: Parser) -> None:
    _model_and_file(parser)
    parser.add_settings(LengthSettings)
    parser.add_argument("--mistakes", metavar="OUT.csv", help="List the rows, the least believed label first.")
    _json_flag(parser)


def _evaluate(given: Given) -> None:
    options = {name: given.pop(name) for name in ("model", "file", "device", "mistakes")}
    as_json, generation = given.pop("json"), _take(GenerationSettings, given)
    options["lengths"] = _take(LengthSettings, given)
    columns = TaskColumns.parse(given)
    from truestep.runs.files import to_json
    from truestep.serving.evaluate import evaluate

    scores = evaluate(columns=columns, generation=generation, **options)
    print(to_json(scores) if as_json else summary.of_evaluation(scores))


def _declare_predict(parser: Parser) -> None:
    _model_and_file(parser)
    parser.add_argument("--out", metavar="FILE", required=True, help="The .csv, .tsv or .jsonl file to write.")
    parser.add_argument("--probabilities", action="store_true", help="Add each label's probability.")
    parser.add_argument(
        "--min-confidence", type=float, metavar="X", help="Leave a row unanswered if its confidence is below this."
    )


def _predict(given: Given) -> None:
    options = {name: given.pop(name) for name in ("model", "file", "out", "probabilities", "device", "min_confidence")}
    options["generation"] = _take(GenerationSettings, given)
    columns = TaskColumns.parse(given)
    from truestep.serving.predict import predict

    print(f"Wrote {plural(predict(columns=columns, **options), 'prediction')} to {options['out']}.")


def _declare_inspect(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="The file to read.")
    parser.add_argument("--model", help="Also show the rows as this model's tokens.")
    parser.add_argument("--chat-template", metavar="FILE", help="With --model, as in finetune.")
    _json_flag(parser)
    parser.add_settings(TaskColumns)


def _inspect(given: Given) -> None:
    from truestep.jobs.inspect import inspect

    file, model, as_json = (given.pop(name) for name in ("file", "model", "json"))
    template = given.pop("chat_template")
    inspect(file, TaskColumns.parse(given), as_json=as_json, model=model, chat_template=template)


def _declare_export(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("--format", choices=("dense", "onnx"), required=True, help="dense is for stock transformers.")
    parser.add_argument("--int8", action="store_true", help="Quantize the ONNX model's weights.")
    parser.add_argument("--out", metavar="DIR", required=True, help="The folder to write.")
    _pickle_flag(parser)


def _export(given: Given) -> None:
    from truestep.serving.export import export

    export(**given)


def _declare_bench(parser: Parser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help=_MODEL)
    _json_flag(parser)
    _pickle_flag(parser)
    parser.add_settings(BenchSettings)


def _bench(given: Given) -> None:
    models, as_json = given.pop("models"), given.pop("json")
    settings = BenchSettings.parse(given)
    from truestep.serving.bench import bench

    bench(models, settings, as_json)


def _declare_sweep(parser: Parser) -> None:
    parser.add_argument("file", metavar="SWEEP.yaml", help="A file with `job`, `base` and `grid`.")
    parser.add_argument("--out", metavar="DIR", required=True, help="The folder for the runs and the report.")
    _pickle_flag(parser)


def _sweep(given: Given) -> int:
    from truestep.jobs.sweep import sweep

    return 0 if sweep(**given) else 1


def _declare_report(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="Run folders.")
    parser.add_argument("--out", metavar="FILE.html", help="The page to write.")


def _report(given: Given) -> None:
    from truestep.jobs.report import report

    print(report(**given))


def _job(job: str, text: str, usage: str) -> Command:
    return Command(text, f"--model M {usage} [--out DIR] [options]", partial(_declare_job, job), partial(_run_job, job))


COMMANDS = {
    "demo": Command("Fine-tune a small model on sample tickets.", "[--out DIR]", _declare_demo, _demo),
    "finetune": _job(
        "finetune", "Fine-tune a model on labelled rows.", "(--train F [--eval F...] | --glue TASK --data DIR)"
    ),
    "pretrain": _job("pretrain", "Pretrain a language model on text.", "--train F... --objective causal|masked"),
    "compress": _job(
        "compress", "Shrink a model or its attention, and train its accuracy back.", "--train F [--eval F] --keep 0.25"
    ),
    "evaluate": Command("Score a model on a labelled file.", "MODEL FILE [options]", _declare_evaluate, _evaluate),
    "predict": Command(
        "Write a model's answer for each row.", "MODEL FILE --out FILE [options]", _declare_predict, _predict
    ),
    "inspect": Command("Show how a file is read.", "FILE [options]", _declare_inspect, _inspect),
    "export": Command(
        "Convert a model for serving.", "MODEL --format dense|onnx [--int8] --out DIR", _declare_export, _export
    ),
    "bench": Command("Measure models' latency and memory.", "MODEL... [options]", _declare_bench, _bench),
    "sweep": Command("Run a grid of settings, and compare them.", "SWEEP.yaml --out DIR", _declare_sweep, _sweep),
    "report": Command(
        "Write the report of one run, or compare several.", "RUN... [--out FILE.html]", _declare_report, _report
    ),
}
