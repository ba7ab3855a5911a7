"""Large files go through the disk and a cache, and give what small ones do. Here every file counts as large."""

import errno
import json
import os
import random
import stat
import subprocess
import sys
from pathlib import Path

import plain
import pytest
import tiny
import torch
import transformers

import truestep
from truestep.core import cache, cores
from truestep.data.tokens import store
from truestep.jobs import entries, prepared
from truestep.jobs.job import open_job
from truestep.jobs.settings import FinetuneSettings
from truestep.readers import reading

AS_LARGE = [(entries, "LARGE", 0), (reading, "IN_MEMORY_UP_TO", 0), (cores, "FEWEST", 0), (cores, "CHUNK", 7)]
AS_LARGE += [(store, "_HELD_BYTES", 100)]


@pytest.fixture
def as_large(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    return lambda: [monkeypatch.setattr(*change) for change in AS_LARGE]


def chats(path, count=40):
    draw = random.Random(0)
    rows = ({name: " ".join(draw.choices(tiny.WORDS, k=6)) for name in ("prompt", "response")} for _ in range(count))
    return written(path, rows)


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def settings(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", transformers.AutoModelForCausalLM)
    return {"model": str(model), "train": str(chats(tmp_path / "chats.jsonl")), "out": str(tmp_path / "run")}


def tokens_of(settings):
    return prepared.prepare(open_job(FinetuneSettings.parse(settings))).data.train.fingerprint


def held():
    return sorted(path for path in (cache.cache_folder() / "examples").glob("*") if path.is_dir())


@pytest.mark.sample("chat", "classification")
@pytest.mark.parametrize("task", ["chat", "classification", "multilabel", "multiple-choice", "dpo", "embedding"])
def test_a_cached_run_and_its_resume_end_at_an_uncached_one_s_bits(
    task, settings, as_large, saved_model, tmp_path, capsys
):
    draw = random.Random(1)
    names = {"dpo": ("prompt", "chosen", "rejected"), "embedding": ("query", "positive")}.get(task)
    if names:
        written(
            Path(settings["train"]),
            ({name: " ".join(draw.choices(tiny.WORDS, k=5)) for name in names} for _ in range(40)),
        )
    elif task != "chat":
        written(Path(settings["train"]), plain.rows(40, task))
        settings |= plain.columns(task)
    settings |= {"steps": 3, "batch_size": 8} | ({} if task in ("chat", "dpo") else {"model": saved_model()})
    expected = truestep.finetune(**settings | {"out": tmp_path / "small"})
    said = capsys.readouterr().err
    assert not (tmp_path / "cache").exists()

    as_large()
    truestep.finetune(**settings, stop_after=1)
    assert "The tokens take" in capsys.readouterr().err
    resumed = truestep.finetune(out=settings["out"], resume=True)
    again = capsys.readouterr().err
    torch.testing.assert_close(plain.weights(resumed.out), plain.weights(expected.out), rtol=0, atol=0)
    assert resumed.details["evaluations"] == expected.details["evaluations"]
    assert "Reusing the tokens" in again and next(line for line in said.splitlines() if "Holding out" in line) in again
    assert [stat.S_IMODE(path.stat().st_mode) for path in held()] == [0o700]


def test_each_part_of_the_key_gives_its_own_tokens(settings, as_large, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{% for m in messages %}{{ m.content }} red [SEP]{% endfor %}")
    other = tiny.save(tmp_path / "other", "llama", transformers.AutoModelForCausalLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens([f"{tiny.WORDS[0]} {word}" for word in tiny.WORDS])
    tokenizer.save_pretrained(other)
    network = transformers.AutoModelForCausalLM.from_pretrained(other)
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network.save_pretrained(other)
    (tmp_path / "elsewhere").mkdir()
    changes = [
        {},
        {"chat_template": str(template)},
        {"max_length": 14},
        {"seed": 1},
        {"holdout": 0.3},
        {"model": str(other)},
    ]
    changes += [
        {"train": str(chats(tmp_path / "elsewhere" / "chats.jsonl", 41))},
        {"text": ["response"], "label": "prompt", "task": "chat"},
    ]
    expected = [tokens_of(settings | change) for change in changes]
    as_large()
    for _ in range(2):
        assert [tokens_of(settings | change) for change in changes] == expected
    assert len(set(expected)) == len(held()) == len(changes)


def test_a_bad_row_is_refused_by_its_line_and_a_full_disk_by_name(settings, as_large, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    as_large()
    with monkeypatch.context() as patch, pytest.raises(truestep.InputError, match=r"cache .*No space"):
        patch.setattr(store._Growing, "_write", full)
        tokens_of(settings)
    template = Path(settings["out"]).with_name("strict.jinja")
    template.write_text(
        "{% for m in messages %}{{ raise_exception('no') if m.content == '?' else m.content }}[SEP]{% endfor %}"
    )
    with Path(settings["train"]).open("a") as file:
        file.write('{"prompt": "?", "response": "red"}\n')
    with pytest.raises(truestep.InputError, match="line 41: the model's chat template refuses"):
        tokens_of(settings | {"chat_template": str(template), "holdout": 0})
    assert not held()


def test_old_entries_go_when_the_cache_outgrows_its_share(settings, as_large, monkeypatch):
    as_large()
    monkeypatch.setattr(cache, "_DISK_SHARE", 0)
    tokens_of(settings), tokens_of(settings | {"seed": 1})
    old, recent = held()
    os.utime(old, (0, 0))
    tokens_of(settings | {"seed": 2})
    assert len(held()) == 2 and recent in held() and old not in held()


KILLED = """
import os, random, signal, sys, json, time
sys.path[:0] = json.loads(sys.argv[2])
import test_large_files as module
for change in module.AS_LARGE:
    setattr(*change)
settings, draw = json.loads(sys.argv[1]), random.Random(0)
module.tokens_of(settings | {"seed": 1})
began = time.perf_counter()
module.tokens_of(settings | {"seed": 2})
seconds = time.perf_counter() - began
for _ in range(8):
    children = [os.fork() or os._exit(not module.tokens_of(settings)) for _ in range(2)]
    time.sleep(draw.random() * seconds)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_runs_that_are_killed_at_random_moments_two_at_once_leave_no_wrong_cache(settings, as_large):
    chats(Path(settings["train"]), 600)
    expected, paths = tokens_of(settings), json.dumps([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    subprocess.run(
        [sys.executable, "-c", KILLED, json.dumps(settings), paths], check=True, env=environment, timeout=200
    )
    as_large()
    assert tokens_of(settings) == expected and not [path for path in held() if path.suffix]


def test_the_key_follows_a_file_to_another_part_and_not_a_log_beside_it(settings, as_large, tmp_path):
    for name, count in (("train/a.jsonl", 10), ("train/b.jsonl", 20), ("validation/c.jsonl", 30)):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        chats(tmp_path / "set" / name, count)
    as_large()
    before = tokens_of(settings := settings | {"train": str(tmp_path / "set")})
    (tmp_path / "set" / "train.log").write_text("step 1")
    assert tokens_of(settings) == before and len(held()) == 1
    (tmp_path / "set" / "train" / "b.jsonl").rename(tmp_path / "set" / "validation" / "b.jsonl")
    assert tokens_of(settings) != before


@pytest.mark.parametrize("is_large", [False, True])
def test_prompts_are_held_out_and_cached(is_large, settings, as_large):
    written(Path(settings["train"]), ({"prompt": f"{word} red", "answer": "1"} for word in tiny.WORDS[:20]))
    if is_large:
        as_large()
    result = truestep.finetune(
        **settings, reward=[lambda completions, **_: list(map(len, completions))], steps=1, max_new_tokens=2
    )
    assert result.details["examples"]["holdout"] and len(held()) == is_large
