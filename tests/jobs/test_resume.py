"""However a run is stopped, it resumes to the very same weights, and its folder loses nothing."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import plain
import pytest
import safetensors
import torch

import truestep
from truestep.runs import checkpoints
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import Migration

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


class At(truestep.Callback):
    """Acts after one update, and notes the steps that ran."""

    def __init__(self, step=None, act=None):
        self.step, self.act, self.steps = step, act, []

    def on_update(self, run, update):
        self.steps.append(update.step)
        if update.step == self.step:
            self.act()


@pytest.fixture(
    scope="module",
    params=[{"head_init": "random"}, {"precision": "fp16", "loss_scale": 2.0**20, "loss_scale_interval": 3}],
    ids=["fp32", "fp16"],
)
def calm(request, saved_model, tmp_path_factory):
    """The settings of 3 epochs of 4 steps, and the folder of that run left in peace."""
    folder = tmp_path_factory.mktemp("calm")
    train = plain.write_csv(folder / "rows.csv", plain.rows(33))
    settings = {
        "model": saved_model(),
        "train": train,
        "epochs": 3,
        "batch_size": 8,
        "lr": 0.01,
        "save_every": 2,
        "device": "cpu",
        **request.param,
    }
    truestep.finetune(out=folder / "run", **settings)
    return settings, folder / "run"


@pytest.fixture
def settings(saved_model, tmp_path):
    train = plain.write_csv(tmp_path / "rows.csv", plain.rows(33))
    where = {"model": saved_model(), "train": train, "out": tmp_path / "run"}
    return where | {"batch_size": 8, "lr": 0.01, "steps": 12, "head_init": "random"}


def assert_resumes(calm, out, from_step):
    (settings, expected), watch = calm, At()
    assert not (out / "result.json").exists()
    truestep.finetune(out=out, resume=True, callbacks=[watch], **settings)
    assert watch.steps == list(range(from_step + 1, 13))
    torch.testing.assert_close(plain.weights(out), plain.weights(expected), rtol=0, atol=0)
    assert [line | {"seconds": 0} for line in plain.log(out)] == [line | {"seconds": 0} for line in plain.log(expected)]
    last = (Path(run, "checkpoints/step-12/part-00000.safetensors").read_bytes() for run in (out, expected))
    assert next(last) == next(last)


@pytest.mark.sample("fp16-3")
@pytest.mark.parametrize("step", [3, 4])
def test_stop_after(calm, step, tmp_path):
    assert not truestep.finetune(out=tmp_path, stop_after=step, **calm[0]).complete
    assert_resumes(calm, tmp_path, step)


@pytest.mark.sample("fp32-15-SystemExit")
@pytest.mark.parametrize(("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_and_names_the_command(calm, number, ending, tmp_path, capsys):
    handler = signal.getsignal(number)
    with pytest.raises(ending):
        truestep.finetune(out=tmp_path, callbacks=[At(5, lambda: signal.raise_signal(number))], **calm[0])
    assert f"truestep finetune --out {tmp_path} --resume" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    assert_resumes(calm, tmp_path, 5)


@pytest.mark.sample("fp32")
def test_a_second_ctrl_c_stops_at_once(calm, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        truestep.finetune(
            out=tmp_path, callbacks=[At(5, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])], **calm[0]
        )
    assert_resumes(calm, tmp_path, 4)


@pytest.mark.sample("fp32-True")
@pytest.mark.parametrize("during_save", [False, True])
def test_sigkill(calm, during_save, tmp_path):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def train():
        torch.set_num_threads(1)
        act = (lambda: setattr(checkpoints, "sync", die)) if during_save else die
        truestep.finetune(out=tmp_path, callbacks=[At(7, act)], **calm[0])

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('\0\0\0\n{"step": 9, "lo')
    assert_resumes(calm, tmp_path, 6)


@pytest.mark.sample("fp32-cut-part", "fp32-flip-state.json")
@pytest.mark.parametrize("file", ["part-00000.safetensors", "state.json", "SHA256SUMS"])
@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(calm, file, harm, tmp_path, capsys):
    truestep.finetune(out=tmp_path, stop_after=7, **calm[0])
    path = tmp_path / "checkpoints/step-7" / file
    content = bytearray(path.read_bytes())
    content[-30] ^= harm == "flip"
    path.write_bytes(content[: len(content) // 2] if harm == "cut" else content)
    assert_resumes(calm, tmp_path, 6)
    assert "step-7 is damaged" in capsys.readouterr().err


@pytest.mark.sample("fp32")
def test_a_full_disk_leaves_the_last_checkpoint_whole(calm, tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch, pytest.raises(truestep.RunError, match=r"step-6.*No space left.*--resume"):
        truestep.finetune(
            out=tmp_path, callbacks=[At(5, lambda: patch.setattr(checkpoints, "save_file", full))], **calm[0]
        )
    assert_resumes(calm, tmp_path, 4)


def test_only_hardware_and_run_settings_may_change(settings, command):
    truestep.finetune(stop_after=2, **settings)
    resume = ("finetune", "--out", settings["out"], "--resume")
    status, _, errors = command(*resume, "--lr", "0.02", "--seed", "1")
    assert status == 2
    assert "--lr was 0.01 and is now 0.02" in errors
    assert "--seed was 0 and is now 1" in errors
    other = plain.rows(33)
    other[5]["text"] += " cat"
    status, _, errors = command(*resume, "--train", plain.write_csv(settings["train"].with_name("other.csv"), other))
    assert status == 2
    assert "data has changed" in errors
    assert "earlier release" not in errors
    moved = shutil.copy(settings["train"], settings["train"].with_name("moved.csv"))
    assert command(*resume, "--train", moved, "--micro-batch-size", 3, "--eval-every", 5, "--metric", "loss")[0] == 0


def test_resuming_a_finished_run_trains_and_changes_nothing(settings):
    first, watch = truestep.finetune(**settings), At()
    files = {path: path.read_bytes() for path in settings["out"].rglob("*") if path.is_file()}
    assert truestep.finetune(resume=True, callbacks=[watch], **settings) == first
    assert watch.steps == []
    assert files == {path: path.read_bytes() for path in files}


def test_two_live_runs_cannot_share_a_folder(settings):
    with RunFolder(settings["out"]).locked(), pytest.raises(truestep.InputError, match="another run is using"):
        truestep.finetune(resume=True, **settings)


def test_overwrite_removes_only_what_truestep_wrote(settings):
    out = settings["out"]
    truestep.finetune(lora_rank=2, **settings)
    mine = [out / "notes.txt", out / "model/LICENSE", out / "checkpoints/step-12/notes.txt", out / "wandb/mine.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with pytest.raises(truestep.InputError, match="already holds a run"):
        truestep.finetune(**settings)
    with pytest.raises(truestep.InputError, match="nope"):
        truestep.finetune(overwrite=True, label="nope", **settings)
    with pytest.raises(truestep.InputError, match="which it starts from"):
        truestep.finetune(overwrite=True, **settings | {"model": out / "model"})
    assert (out / "result.json").exists()
    truestep.finetune(overwrite=True, **settings | {"steps": 1})
    assert sum(path.read_bytes() == b"mine" for path in out.rglob("*") if path.is_file()) == 4
    assert (out / "model/LICENSE").exists()
    assert not any((out / name).exists() for name in ("adapter", ".replaced", "checkpoints/step-12"))


def test_overwrite_keeps_the_old_model_until_the_new_one_is_complete(settings, capsys):
    out, settings = settings["out"], settings | {"steps": 2}
    first = truestep.finetune(**settings)
    old = {path: path.read_bytes() for path in (out / "model").iterdir()}
    with pytest.raises(truestep.RunError):
        truestep.finetune(overwrite=True, **settings | {"lr": 1e30})
    truestep.finetune(overwrite=True, stop_after=1, seed=1, **settings)
    assert old == {path: path.read_bytes() for path in (out / "model").iterdir()}
    assert json.loads((out / ".replaced/result.json").read_text())["metrics"] == first.metrics
    assert truestep.load(out).predict("red cat") in plain.COLOURS
    assert "the model of the run that it is to replace" in capsys.readouterr().err

    assert truestep.finetune(out=out, resume=True).complete
    assert (out / "model/model.safetensors").read_bytes() != old[out / "model/model.safetensors"]
    assert not (out / ".replaced").exists()


@pytest.mark.slow
def test_a_resume_knows_the_model_and_the_teacher_by_their_content(settings, command, tmp_path):
    model = Path(shutil.copytree(settings["model"], tmp_path / "model"))
    teacher = truestep.finetune(**settings | {"out": tmp_path / "teacher", "steps": 0}).model
    truestep.finetune(**settings | {"model": model, "teacher": teacher.parent, "steps": 2, "stop_after": 1})
    resume = ("finetune", "--out", settings["out"], "--resume")

    def other_weights(content):
        return content[:-4] + bytes(3) + b"?"

    def other_config(content):
        return json.dumps(json.loads(content) | {"hidden_act": "relu"}).encode()

    for folder, role in ((model, "model"), (teacher, "teacher")):
        for file, change, part in (
            (folder / "model.safetensors", other_weights, "weights"),
            (folder / "config.json", other_config, "config.json"),
        ):
            content = file.read_bytes()
            file.write_bytes(change(content))
            status, _, errors = command(*resume)
            assert (status, f"the {role}'s {part} has changed" in errors) == (2, True), errors
            file.write_bytes(content)
    moved = model.rename(tmp_path / "moved"), teacher.rename(tmp_path / "moved-teacher")
    status, _, errors = command(
        *resume,
        "--config",
        settings["out"] / "config.yaml",
        "--model",
        moved[0],
        "--teacher",
        moved[1],
        "--allow-pickle",
    )
    assert (status, "Resuming from step 1" in errors) == (0, True), errors


def test_a_run_of_the_first_release_says_that_files_may_be_read_differently(tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "stored"))
    assert Migration.of("stopped", resume=True).announcement
    Path("other.csv").write_text("".join(Path("train.csv").read_text().splitlines(keepends=True)[:-1]))
    resume = ("finetune", "--out", "stopped", "--resume", "--stop-after", 4)
    status, _, errors = command(*resume, "--train", "other.csv")
    assert (status, "may read the file differently. `truestep inspect" in errors) == (2, True)
    assert command(*resume, "--config", "stopped/config.yaml", "--model", Path("base").resolve())[0] == 0
    assert Migration.of("stopped", resume=True).announcement


def test_a_resume_writes_a_lost_model_again_or_says_why_not(settings):
    out, watch, settings = settings["out"], At(), settings | {"steps": 2, "resume": True}
    truestep.finetune(**settings)
    assert not Migration.of(out, resume=True).announcement
    weights = (out / "model/model.safetensors").read_bytes()
    (out / "model/model.safetensors").unlink()
    with pytest.raises(truestep.InputError, match=r"model\.safetensors is gone. Put it back, or move"):
        truestep.finetune(**settings)
    shutil.rmtree(out / "model")
    assert truestep.finetune(callbacks=[watch], **settings).complete
    assert (watch.steps, (out / "model/model.safetensors").read_bytes()) == ([], weights)
    shutil.rmtree(out / "model")
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(truestep.InputError, match="and so is the checkpoint"):
        truestep.finetune(**settings)
    assert (out / "result.json").exists()


def test_a_strangers_files_are_never_replaced(settings):
    settings["out"].mkdir()
    (settings["out"] / "config.yaml").write_text("mine: 1")
    with pytest.raises(truestep.InputError, match="was not written by truestep"):
        truestep.finetune(overwrite=True, **settings)


@pytest.mark.sample("last")
@pytest.mark.parametrize("select", ["best", "last"])
def test_patience_and_the_saved_models_metrics(select, settings, command):
    # The evaluation file's labels are wrong, so learning only makes it worse.
    wrong = plain.write_csv(
        settings["train"].with_name("wrong.csv"), [row | {"label": "red"} for row in plain.rows(9, seed=1)]
    )
    more = {
        "eval": wrong,
        "metric": "loss",
        "eval_every": 1,
        "save_every": 1,
        "keep_checkpoints": 1,
        "patience": 3,
        "select": select,
    }
    truestep.finetune(stop_after=2, **settings, **more)
    result = truestep.finetune(resume=True, **settings, **more)
    losses = [line["eval_loss"] for line in plain.log(result.out) if "eval_loss" in line]
    best = losses.index(min(losses)) + 1
    assert result.steps == len(losses) == best + 3 < 12
    assert RunFolder(result.out).checkpoints.steps() == [best, best + 3]
    assert result.metrics["loss"] == (min(losses) if select == "best" else losses[-1])
    assert json.loads(command("evaluate", result.model, wrong, "--json")[1])["metrics"] == pytest.approx(
        result.metrics, rel=1e-5
    )
