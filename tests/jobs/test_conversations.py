"""What a conversation holds is learnt, or a message says that it is not. Expected texts are written out by hand."""

import copy
import json
import random
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import tiny_text
import torch
import transformers
from stages import encode, read_first
from stock_language import CAUSAL, IGNORED, ONE_SGD_STEP, assert_stock_update, chat_model, stock_loss
from transformers.utils import chat_template_utils

import truestep
from truestep.core.examples import Schema
from truestep.core.weights import frozen_checksum
from truestep.jobs.finetune import plan_finetune
from truestep.jobs.settings import FinetuneSettings
from truestep.readers.settings import ColumnSettings
from truestep.tasks.chat import ChatHead

CASES = Path(__file__).parents[1] / "chat_cases"
TOOLS = json.dumps(json.loads((CASES / "tool-calls.jsonl").read_text().splitlines()[0])["tools"])
CALLING = (
    f'[system]Tools: {TOOLS}[user]Where is order {{order}}?[assistant]«<call>track {{{{"order": {{order}}}}}}</call>»'
    "[tool]at the depot[assistant]«It arrives tomorrow.»"
).replace(TOOLS, "{tools}")
ASKED, RETRIED = "[user]{sum}[assistant]", "[user]{sum}[assistant]No idea.[user]Try again.[assistant]«{result}»"
VALUES = [
    {"sum": "What is 6 times 7?", "result": 42, "why": "Six sevens make forty-two.", "order": 41, "n": 1, "f": "one"},
    {"sum": "What is 9 plus 4?", "result": 13, "why": "Nine and four make thirteen.", "order": 52, "n": 2, "f": "two"},
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def template(name):
    return (CASES / f"{name}.jinja").read_text()


def spelled_out(text, tokenizer):
    """[role] begins a turn, and «» marks the targets, which the end of their turn joins."""
    text = re.sub(r"\[(system|user|assistant|tool)]", r"<|im_end|>\n<|im_start|>\1\n", text)
    text = text.removeprefix("<|im_end|>\n").replace("»<|im_end|>", "»").replace("»", "<|im_end|>»")
    parts = [tokenizer(part)["input_ids"] for part in re.split("[«»]", text)]
    labels = [token if at % 2 else IGNORED for at, part in enumerate(parts) for token in part]
    return [token for part in parts for token in part], labels


@pytest.mark.parametrize(
    ("file", "name", "expected", "note"),
    [
        ("tool-calls.jsonl", "tools", CALLING, '"tools" is read as'),
        ("function-calls.json", "tools", CALLING, '"tools" is read as'),
        ("reasoning-field.jsonl", "reasoning-field", ASKED + "«<think>{why}</think>{result}»", None),
        ("reasoning-field.jsonl", "plain", ASKED + "«<think>{why}</think>{result}»", 'place for "reasoning_content"'),
        ("reasoning-field.jsonl", "cuts-reasoning", ASKED + "<think>«{why}</think>{result}»", None),
        ("reasoning-inline.jsonl", "cuts-reasoning", ASKED + "<think>«{why}</think>{result}»", None),
        ("weight.jsonl", "plain", RETRIED, None),
        ("train-false.jsonl", "plain", RETRIED, None),
        ("system.jsonl", "system-in-last-turn", "[user]Answer in digits. {sum}[assistant]«{result}»", None),
        (
            "system.jsonl",
            "dated",
            "[system]It is 01 Jan 2026 12:00:00.[system]Answer in digits." + ASKED + "«{result}»",
            "prints the date",
        ),
        (
            "late-system.jsonl",
            "first-system-only",
            "[user]Hello.[assistant]«Hello.»[user]Answer in digits.\n\n{sum}[assistant]«{result}»",
            r'line 1\), .* "system" message, so it is joined.*\n.*line 2\), .* "developer" message, so',
        ),
        ("code.jsonl", "plain", "[user]def {f}():[assistant]«\n    return {n}»", None),
        ("verdicts.jsonl", "plain", ASKED + "«{result}»", "2 rows; left out 2 marked as false"),
        ("preferences.jsonl", "plain", ASKED + "«{result}»", "not used: chosen, rejected"),
    ],
    ids=lambda value: str(value)[:22],
)
def test_each_case_takes_the_stock_update_on_its_targets(file, name, expected, note, capsys):
    start, tokenizer = chat_model(template(name), max_position_embeddings=512)
    result = truestep.finetune(model=start, train=CASES / file, **ONE_SGD_STEP)
    notes = capsys.readouterr().err
    assert re.search(note, notes) if note else "warning" not in notes
    rows = [spelled_out(expected.format(tools=TOOLS, **values), tokenizer) for values in VALUES]
    assert_stock_update(CAUSAL, start, result, rows)


@pytest.mark.parametrize(
    ("file", "name", "shown"),
    [
        ("tool-calls.jsonl", "tools", '«<call>track {"order": 41}</call><|im_end|>»'),
        ("reasoning-field.jsonl", "reasoning-field", "«<think>Six sevens make forty-two.</think>42<|im_end|>»"),
        ("tool-calls.jsonl", "plain", "line 1: the model's chat template cannot render tool calls"),
        ("images.jsonl", "plain", 'line 1: the picture "1.jpg" is missing'),
    ],
)
def test_inspect_shows_the_targets_or_the_refusal(file, name, shown, command):
    start, _ = chat_model(template(name), max_position_embeddings=512)
    status, out, errors = command("inspect", CASES / file, "--model", start)
    assert shown in (errors if status else out)


def test_a_run_with_a_dated_template_resumes_on_another_day(command, monkeypatch):
    start, _ = chat_model(template("dated"))
    flags = ("--model", start, "--train", CASES / "system.jsonl", "--steps", 2, "--holdout", 0, "--out", "run")
    command("finetune", *flags, "--stop-after", 1)
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2040, 2, 3)))
    status, _, errors = command("finetune", "--out", "run", "--resume")
    assert (status, "Resuming from step 1" in errors) == (0, True), errors


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return [path]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in items for leaf in leaves(item, (*path, key))]


def changed(row, path, rng):
    row = holder = copy.deepcopy(row)
    for key in path[:-1]:
        holder = holder[key]
    old = holder[path[-1]]
    if path[-1] == "role":
        holder["role"] = rng.choice([role for role in ("system", "user", "tool") if role != old])
    else:
        holder[path[-1]] = not old if isinstance(old, int) else f"{old} {rng.choice(tiny.WORDS)}"
    return row


@pytest.mark.sample("first-system-only", "system-in-last-turn", "tools")
@pytest.mark.parametrize("name", [path.stem for path in sorted(CASES.glob("*.jinja"))] + [None])
def test_changing_any_field_changes_the_update_or_a_message_names_it(name, capsys):
    rng, tokenizer = random.Random(name or 0), tiny_text.tokenizer(template=name and template(name))
    model = tiny.model("llama", CAUSAL, vocab_size=len(tokenizer), max_position_embeddings=512, num_hidden_layers=1)

    def said(role, **fields):
        return {"role": role, "content": " ".join(rng.sample(tiny.WORDS, 2)), **fields}

    call = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": {"order": 1}}}
    calling = [said("assistant", tool_calls=[call]), said("tool", tool_call_id="c1")] if name in ("tools", None) else []
    messages = [
        said("user", name="ann", weight=0),
        said("assistant", train=False, thinking="green"),
        said("developer"),
        said("user"),
        *calling,
        said("assistant", reasoning_content="blue", weight=1, mood="good"),
        said("user"),
    ]
    row = {"id": "a", "system": "be good", "tools": [{"name": "track"}], "messages": messages, "label": True}

    def update(row):
        reading = read_first([row, {"messages": messages[3:4] + messages[-2:-1]}], ColumnSettings())
        rows = []
        for example in encode(reading.records, Schema("chat", max_length=512), tokenizer):
            for ids, _, read in example.sequences:
                rows.append((ids, [token if at - 1 in read else IGNORED for at, token in enumerate(ids)]))
        rows = [(ids.tolist(), list(map(int, labels))) for ids, labels in rows]
        return torch.autograd.grad(stock_loss(model, rows), model.lm_head.weight)[0]

    before = update(row)
    for path in leaves(row):
        capsys.readouterr()
        if torch.equal(update(changed(row, path, rng)), before):
            notes = capsys.readouterr().err
            field = "tools" if path[0] == "tools" else path[-1]
            if field in ("role", "content"):  # These are named by their message.
                is_last = path[1] == len(messages) - 1
                assert is_last or field == "role", "all other text reaches the model"
                field = "after the last answer" if is_last else "so it is joined"
            assert re.search(rf'["., ]{field}', notes), path


def base_model(tied):
    """As after pretraining: a token that never occurred has the same row as another such."""
    start, tokenizer = chat_model(tiny_text.CHATML, hidden_size=32, tie_word_embeddings=tied, eos_token_id=4)
    model = CAUSAL.from_pretrained(start)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[:5] = 0
    model.save_pretrained(start)
    return start, tokenizer


ROWS = [{"prompt": "cat", "response": "good"}, {"prompt": "dog", "response": "lost"}]


@pytest.mark.sample("False")
@pytest.mark.parametrize("tied", [True, False])
def test_lora_teaches_a_base_model_to_stop_and_its_adapter_opens_in_peft(tied, capsys):
    peft = pytest.importorskip("peft")
    start, tokenizer = base_model(tied)
    settings = {"lora_rank": 4, "steps": 30, "lr": 2e-2, "holdout": 0, "save_every": 100}
    result = truestep.finetune(model=start, train=ROWS, **settings)
    model = truestep.load(result.model)
    model.max_new_tokens = 10
    assert model.predict(["cat", "dog"]) == ["good", "lost"]
    assert "cut off" not in capsys.readouterr().err
    ids = tokenizer("<|im_start|>cat<|im_end|> dog", return_tensors="pt")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "adapter")
    torch.testing.assert_close(adapted(**ids).logits, model.model(**ids).logits, atol=1e-4, rtol=1e-4)


def test_rows_that_the_first_release_kept_frozen_train_from_its_checkpoint_on(monkeypatch, capsys):
    pytest.importorskip("peft")
    settings = {"model": base_model(True)[0], "train": ROWS, "lora_rank": 2, "steps": 2, "holdout": 0, "out": "run"}
    with monkeypatch.context() as earlier:
        earlier.setattr(ChatHead, "untrained_tokens", lambda self, model: [])
        frozen = frozen_checksum(plan_finetune(FinetuneSettings(**settings)).model)
        truestep.finetune(**settings, stop_after=1)
    manifest = json.loads(Path("run/run.json").read_text())
    del manifest["revision"]
    manifest["contents"]["model's frozen weights"] = frozen
    manifest["settings"] = {
        name: value
        for name, value in manifest["settings"].items()
        if name not in ("group", "exact_labels", "new_classes")
    }
    Path("run/run.json").write_text(json.dumps(manifest))
    result = truestep.finetune(**settings, resume=True)
    assert CAUSAL.from_pretrained(result.model).lm_head.weight[4].any()
    said = capsys.readouterr().err
    assert "an earlier release began" in said and "Resuming from step 1" in said


@pytest.mark.sample("bert-TokenClassification")
@pytest.mark.parametrize(
    ("kind", "head", "rows"),
    [
        ("roberta", "SequenceClassification", [{"text": "red cat", "label": label} for label in "abc"]),
        ("distilbert", "SequenceClassification", [{"text": "red cat", "label": label} for label in "abc"]),
        ("bert", "TokenClassification", [{"words": ["a", "red", "cat"], "tags": ["O", "B-PET", "I-PET"]}]),
    ],
)
def test_a_classifiers_adapter_opens_with_its_auto_class(kind, head, rows):
    peft = pytest.importorskip("peft")
    result = truestep.finetune(model=tiny.save("start", kind), train=rows, lora_rank=2, steps=2, lr=0.1, holdout=0)
    adapted = getattr(peft, f"AutoPeftModelFor{head}").from_pretrained(result.out / "adapter", num_labels=3)
    merged = getattr(transformers, f"AutoModelFor{head}").from_pretrained(result.model)
    ids = tiny.tokenizer(kind)("the red cat", return_tensors="pt")
    torch.testing.assert_close(adapted(**ids).logits, merged(**ids).logits, atol=1e-4, rtol=1e-4)
