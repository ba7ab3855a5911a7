"""What the terminal, the disk or a settings file may do to a command."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from pathlib import Path
from unittest import mock

import plain
import pytest
import tiny
import torch
import transformers

import truestep
from truestep.cli.main import main
from truestep.core.yaml_file import read_mapping
from truestep.serving.predictor import Predictor

NEEDS_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")


@pytest.fixture(scope="module")
def trained(saved_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rows = plain.write_csv(folder / "rows.csv", plain.rows(30))
    return truestep.finetune(model=saved_model(), train=rows, out=folder / "run", steps=1).out, rows


@contextlib.contextmanager
def pipe_without_reader():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:  # Closing it flushes, as Python does when it exits.
        yield stream


@contextlib.contextmanager
def disk_with_room_for(size):
    """The system then refuses to let any file grow beyond this, as a full disk does."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # An import would leave half a .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.sample("nullcontext")
@pytest.mark.parametrize("closed", [pipe_without_reader, contextlib.nullcontext])
def test_a_run_without_a_reader_saves_its_model(closed, saved_model, trained, tmp_path):
    arguments = ["finetune", f"--model={saved_model()}", f"--train={trained[1]}", f"--out={tmp_path}", "--steps=1"]
    with closed() as out, closed() as err, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        assert main(arguments) == 0
        assert main(arguments) == 2
    assert (tmp_path / "result.json").exists()


def test_a_closed_stderr_does_not_end_a_run_in_python(saved_model, trained, tmp_path):
    with pipe_without_reader() as closed, contextlib.redirect_stderr(closed):
        assert truestep.finetune(model=saved_model(), train=trained[1], out=tmp_path, steps=1).complete


@NEEDS_LINUX
def test_a_result_that_a_full_disk_cannot_take_is_a_failure(capsys):
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(full):
        assert main(["--help"]) == 1
    assert capsys.readouterr().err == f"error: {os.strerror(errno.ENOSPC)}.\n"


@pytest.mark.parametrize(
    "arguments",
    ["report {run} --out old.html", "predict {run} {rows} --out old.csv", "export {run} --format dense --out new"],
)
def test_a_full_disk_gives_one_line_and_costs_no_file(arguments, trained, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("old.html", "old.csv"):
        Path(name).write_text("old")
    with disk_with_room_for(1500):
        status, _, errors = command(*arguments.format(run=trained[0], rows=trained[1]).split())
    assert (status, errors) == (1, f"error: cannot write {arguments.split()[-1]}: {os.strerror(errno.EFBIG)}.\n")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "old", "old.csv": "old"}


def test_a_full_disk_under_the_log_is_reported(saved_model, trained, tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("truestep.runs.log.sync", full)
    with pytest.raises(truestep.RunError, match=r"metrics\.jsonl: No space"):
        truestep.finetune(model=saved_model(), train=trained[1], out=tmp_path, steps=1)


@pytest.mark.parametrize("arguments", ["report {run}", "predict {run} {rows}", "export {run} --format dense"])
@pytest.mark.parametrize("folder", ["n" * 300, "file"], ids=["too long", "in a file"])
def test_a_path_that_cannot_be_gives_one_line(arguments, folder, trained, command, tmp_path):
    (tmp_path / "file").touch()
    out = tmp_path / folder / ("out.html" if "report" in arguments else "out.csv")
    status, _, errors = command(*arguments.format(run=trained[0], rows=trained[1]).split(), "--out", out)
    assert (status, errors.count("\n"), folder in errors) == (2, 1, True)


def test_two_predictions_into_one_file_do_not_mix(trained, command, tmp_path, monkeypatch):
    (run, rows), out, stream = trained, tmp_path / "out.csv", Predictor.stream
    assert command("predict", run, rows, "--out", tmp_path / "alone.csv")[0] == 0

    def after_another_command(self, records):
        monkeypatch.undo()
        assert command("predict", run, rows, "--out", out, "--probabilities")[0] == 0
        return stream(self, records)

    monkeypatch.setattr(Predictor, "stream", after_another_command)
    assert command("predict", run, rows, "--out", out)[0] == 0
    assert out.read_text() == (tmp_path / "alone.csv").read_text()


def test_a_model_with_nan_outputs_gives_no_answers(trained, command, tmp_path):
    folder = shutil.copytree(trained[0] / "model", tmp_path / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained[0] / "model")
    model.classifier.bias = torch.nn.Parameter(torch.tensor([0, torch.nan, 0]))
    model.save_pretrained(folder)
    status, _, errors = command("predict", folder, trained[1], "--out", tmp_path / "out.csv")
    assert (status, "not finite" in errors, (tmp_path / "out.csv").exists()) == (2, True, False)
    assert command("evaluate", folder, trained[1])[:2] == (2, "")
    assert command("export", folder, "--format=dense", "--out", tmp_path / "dense")[0] == 2


def test_a_model_with_nan_outputs_generates_nothing(tmp_path):
    predictor = truestep.load(tiny.save(tmp_path, "gpt2", transformers.AutoModelForCausalLM))
    predictor.model.transformer.ln_f.bias = torch.nn.Parameter(torch.full((16,), torch.nan))
    with pytest.raises(truestep.InputError, match="not finite"):
        predictor.predict("red cat")


def test_a_trainer_saves_no_model_with_nan_outputs(tmp_path):
    rows = [{"input_ids": [0, 5 + row, 2], "labels": row % 2} for row in range(4)]
    trainer = truestep.Trainer(tiny.model(), rows, tokenizer=tiny.tokenizer(), out=tmp_path, steps=1, lr=1e30, warmup=0)
    with pytest.raises(truestep.RunError, match="not finite"):
        trainer.train()
    assert not (tmp_path / "model").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_saved_weights_follow_the_umask(saved_model, trained, command, tmp_path):
    earlier = os.umask(0o027)
    try:
        truestep.finetune(model=saved_model(), train=trained[1], out=tmp_path / "run", steps=1, lora_rank=1)
        assert command("export", tmp_path / "run", "--format=dense", "--out", tmp_path / "dense")[0] == 0
    finally:
        os.umask(earlier)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.safetensors")] == [0o640] * 4


@NEEDS_LINUX
def test_no_file_is_moved_or_replaced_while_it_is_mapped(trained, command, tmp_path, monkeypatch):
    """Windows would refuse."""
    mapped = []

    def watched(move):
        def watch(*paths):
            maps = Path("/proc/self/maps").read_text()
            mapped.extend(path for path in paths if os.fspath(path) in maps)
            return move(*paths)

        return watch

    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(os, "rename", watched(os.rename))
    (run, rows), out = trained, tmp_path / "small"
    options = {"keep": 0.5, "steps": 2, "save_every": 1, "keep_checkpoints": 1, "select": "last"}
    truestep.compress(model=run, train=rows, out=out, stop_after=1, **options)
    assert truestep.compress(out=out, resume=True).complete
    assert command("export", out, "--format=dense", "--out", tmp_path / "dense")[0] == 0
    assert mapped == []


def aliases(merging):
    """Each line stands for nine of the line before."""
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, 12):
        earlier = f"[{', '.join([f'*a{level - 1}'] * 9)}]"
        lines.append(f"a{level}: &a{level} " + (f"{{<<: {earlier}}}" if merging else earlier))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliases(merging=False), "its aliases stand for more than"),
        (aliases(merging=True), "its aliases stand for more than"),
        ("text: &itself [*itself]", "its aliases stand for more than"),
        ("lr: 1\nseed: 0x_", "line 2: '0x_' is not a valid int"),
        ("resume: !!bool perhaps", "line 1: 'perhaps' is not a valid bool"),
        ('model: "a\\0b"', "--model holds a NUL"),
    ],
    ids=["lists", "merges", "circle", "number", "switch", "nul"],
)
def test_yaml_that_means_nothing_is_refused(text, message, command, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    status, _, errors = command("finetune", "--config", tmp_path / "bad.yaml")
    assert (status, message in errors) == (2, True), errors


def test_yaml_keeps_dates_as_text_and_takes_plain_aliases(tmp_path):
    (tmp_path / "good.yaml").write_text("out: 2026-13-45\ntrain: &day 2026-01-15\neval: [*day]")
    assert read_mapping(tmp_path / "good.yaml") == {"out": "2026-13-45", "train": "2026-01-15", "eval": ["2026-01-15"]}
