"""Starting processes, and how they end: by truestep, by torchrun and by horovodrun."""

import json
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import yaml
from parallel.layouts import Outcome, check
from parallel.network import on_loopback

import truestep

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def finetune(inputs, out, **changes):
    settings = {name: value for name, value in inputs.job("classifier").items() if name != "job"}
    return truestep.finetune(**settings | changes, out=out)


def matches_one_process(inputs, out, **changes):
    return check(Outcome.read(out), inputs.alone("classifier", **changes), inputs.alone("classifier", epochs=0))


def workers():
    """Those that a job has started from this process, by rank."""
    children = (child for child in psutil.Process().children() if "truestep.jobs.worker" in child.cmdline())
    return {int(child.environ()["RANK"]): child for child in children}


class At(truestep.Callback):
    def __init__(self, step, action):
        self.step, self.action, self.seen = step, action, []

    def on_update(self, run, update):
        self.seen.append(update.step)
        if update.step == self.step:
            self.action(run)


MISHAPS = {
    "dead": (lambda run: workers()[1].kill(), {}, truestep.RunError, "process 1 was ended by SIGKILL"),
    "hung": (
        lambda run: workers()[1].suspend(),
        {"process_timeout": 8},
        truestep.RunError,
        "process 0 has waited 8 s for another",
    ),
    "ctrl-c": (
        lambda run: os.kill(os.getpid(), signal.SIGINT),
        {"save_every": 100, "strategy": "fsdp"},
        KeyboardInterrupt,
        None,
    ),
}


@pytest.mark.sample("dead")
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_run_outlasts_a_mishap(inputs, tmp_path, capfd, mishap):
    def go(step, action, **changes):
        callback = At(step, action)
        settings = {"processes": 2, "epochs": 3, "save_every": 1, "resume": True, "callbacks": [callback]}
        return finetune(inputs, tmp_path, **settings | changes), callback.seen

    action, changes, ending, message = MISHAPS[mishap]
    with pytest.raises(ending, match=message):
        go(4, action, **changes)
    assert not workers()
    errors = capfd.readouterr().err
    assert (errors.count("Training on 2 processes"), errors.count("A checkpoint is saved")) == (1, mishap == "ctrl-c")
    assert "Traceback" not in errors

    listening = []

    def note_sockets(run):
        sockets = (socket for worker in workers().values() for socket in worker.net_connections())
        listening.extend(socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN)

    result, seen = go(9, note_sockets)
    assert set(listening) == {"127.0.0.1"}
    assert seen == list(range(seen[0], 10))
    assert seen[0] > (4 if mishap == "ctrl-c" else 3)
    assert result.metrics == matches_one_process(inputs, tmp_path, epochs=3).metrics


@pytest.mark.slow
def test_bad_input_is_one_message(command, inputs, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\nred cat,a\nblue dog,b\n")
    flags = ("--train", tmp_path / "rows.csv", "--label", "lable", "--out", tmp_path / "run", "--device", "cpu")
    status, output, errors = command("finetune", "--model", inputs.model("bert", False), *flags, "--processes", 2)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert "lable" in errors


SCRIPT = """
import sys, torch, truestep

torch.manual_seed(0)
model, inputs = torch.nn.Linear(3, 1), torch.arange(15.0).view(5, 3)
engine = truestep.Engine(model, lambda weights: torch.optim.SGD(weights, lr=1), processes=2, clip="none", device="cpu")
before = model.weight.detach().clone()

def loss(model, rows):
    if "fail" in sys.argv and not engine.world.is_main:
        raise KeyError("the real cause")
    return model(rows).mean()

for batch in engine.loader(inputs, batch_size=5):
    engine.step(batch, loss)
if engine.world.is_main:
    print((before - model.weight).tolist())
"""


def run_script(tmp_path, *arguments):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", *arguments]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_a_script_starts_itself_again(tmp_path):
    done = run_script(tmp_path)
    assert (done.returncode, done.stderr) == (0, "Training on 2 processes (ddp) in fp32.\n")
    torch.testing.assert_close(json.loads(done.stdout), [[6.0, 7.0, 8.0]], rtol=1e-5, atol=0)


@pytest.mark.slow
def test_a_script_shows_another_process_s_error_once(tmp_path):
    done = run_script(tmp_path, "fail")
    assert (done.returncode, done.stderr.count("KeyError: 'the real cause'")) == (1, 1)


def in_own_network(inputs, folder, commands, job="classifier", **changes):
    settings = inputs.job(job)
    arguments = f"-m truestep {settings.pop('job')} --config job.yaml --out run"
    for split in ("train", "eval") if job == "classifier" else ():
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, settings[split])))
        settings[split] = f"{split}.jsonl"
    (folder / "job.yaml").write_text(yaml.safe_dump(settings | changes))
    started = " ".join(
        f"{shlex.quote(sys.executable)} {command} {arguments} & p{at}=$!;" for at, command in enumerate(commands)
    )
    done = on_loopback(f"{started} " + " && ".join(f"wait $p{at}" for at in range(len(commands))), folder)
    assert (done.stdout + done.stderr).count("Training on 2 processes") == 1
    check(Outcome.read(folder / "run"), inputs.alone(job), inputs.alone(job, epochs=0))
    return json.loads((folder / "run" / "result.json").read_text())["hardware"]["strategy"]


@pytest.mark.slow
def test_two_torchrun_nodes(inputs, tmp_path):
    node = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --node-rank"
    assert in_own_network(inputs, tmp_path, [f"{node} 0", f"{node} 1"], strategy="fsdp") == "fsdp"


@pytest.mark.horovod
@pytest.mark.parametrize("job", ["classifier", "causal"])
def test_horovodrun(inputs, tmp_path, job):
    pytest.importorskip("horovod", reason="`make test-horovod` builds it")
    horovodrun = f"-m horovod.runner.launch --gloo -np 2 --network-interface lo {shlex.quote(sys.executable)}"
    assert in_own_network(inputs, tmp_path, [horovodrun], job, strategy="horovod", micro_batch_size=2) == "horovod"


@pytest.mark.slow
def test_jobs_follow_each_other_in_one_process_and_leave_it_alone(inputs, tmp_path):
    before = dict(os.environ), torch.get_num_threads()
    for place in range(2):
        finetune(inputs, tmp_path / str(place), processes=2, strategy="deepspeed")  # It keeps the most.
        matches_one_process(inputs, tmp_path / str(place))
    assert not torch.distributed.is_initialized()
    assert torch.get_num_threads() == before[1]
    assert all(os.environ.get(name) == before[0].get(name) for name in ("RANK", "WORLD_SIZE", "OMP_NUM_THREADS"))
