"""The seq2seq task through the commands, against stock transformers and the metrics' own libraries."""

import csv
import json
import sys

import numpy as np
import peft
import plain
import pytest
import sacrebleu
import tiny
import tiny_pairs
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from stages import read_first

import truestep
from truestep.core.examples import Schema
from truestep.readers.settings import ColumnSettings

ROWS, HELD = tiny_pairs.rows(), tiny_pairs.rows(5, seed=1)
ONE_STEP = plain.SGD | {"holdout": 0, "steps": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return tiny_pairs.save(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def trained(t5, tmp_path_factory):
    """With LoRA, stopped and resumed. Its targets are truncated."""
    folder = tmp_path_factory.mktemp("trained")
    files = {"train": plain.write_csv(folder / "train.csv", ROWS), "eval": plain.write_csv(folder / "held.csv", HELD)}
    settings = {"steps": 3, "lr": 0.05, "lora_rank": 2, "max_target_length": 6, "select": "last"}
    truestep.finetune(model=t5, **files, test=files["eval"], out=folder / "run", stop_after=1, **settings)
    truestep.finetune(out=folder / "run", resume=True)
    return folder


def stock(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)


def stock_texts(model, rows, **options):
    tokenizer = tiny.tokenizer("roberta")
    outputs = (model.generate(**tokenizer(row["source"], return_tensors="pt"), **options)[0] for row in rows)
    return [tokenizer.decode(output, skip_special_tokens=True) for output in outputs]


@pytest.mark.sample("t5")
@pytest.mark.parametrize("kind", ["t5", "bart", "marian"])
def test_an_update_in_micro_batches_is_plain_pytorchs_on_the_whole_batch(kind, tmp_path, capsys):
    start = tiny_pairs.save(tmp_path / "start", kind)
    truestep.finetune(model=start, train=ROWS, out=tmp_path / "run", dropout=0, micro_batch_size=2, **ONE_STEP)
    assert "warning: on a sample" not in capsys.readouterr().err
    model = stock(start)
    for name, weight in model.named_parameters():
        weight.requires_grad_(kind != "marian" or "embed_positions" not in name)
    expected = plain.sgd_step(model, tiny_pairs.stock_loss(model, ROWS))
    assert plain.update_error(plain.snapshot(model), plain.snapshot(stock(tmp_path / "run" / "model")), expected) < 1e-4


def test_an_adapter_alone_on_half_precision_weights_is_scored(tmp_path):
    tiny_pairs.model("bart").bfloat16().save_pretrained(tmp_path / "start")
    tiny.tokenizer("roberta").save_pretrained(tmp_path / "start")
    settings = ONE_STEP | {"lora_rank": 2, "no_merge": True, "max_target_length": 6}
    result = truestep.finetune(model=tmp_path / "start", train=ROWS, eval=HELD, out=tmp_path / "run", **settings)
    texts = truestep.load(tmp_path / "run").predict([row["source"] for row in HELD])
    chrf = sacrebleu.corpus_chrf(texts, [[row["target"] for row in HELD]]).score / 100
    assert (result.details["execution"], result.metrics["chrf"]) == ("packed", pytest.approx(chrf))


@pytest.mark.slow
def test_methods_and_a_teacher_do_not_depend_on_the_split(t5, trained, tmp_path):
    settings = ONE_STEP | {"model": t5, "train": ROWS, "method": "r3f", "r3f_epsilon": 0.1, "teacher": trained / "run"}
    for size in (2, 7):
        truestep.finetune(out=tmp_path / str(size), micro_batch_size=size, **settings)
    assert plain.update_error(plain.snapshot(stock(t5)), *(plain.weights(tmp_path / name) for name in "27")) < 1e-4


def test_the_scores_are_the_libraries_on_stock_generation_and_whole_references(trained, command):
    texts, references = stock_texts(stock(trained / "run" / "model"), HELD), [row["target"] for row in HELD]
    rouges = list(map(RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score, references, texts))
    expected = {name: np.mean([row[name].fmeasure for row in rouges]) for name in rouges[0]}
    expected["chrf"] = sacrebleu.corpus_chrf(texts, [references]).score / 100
    assert expected["chrf"] > 0

    result = json.loads((trained / "run" / "result.json").read_text())
    evaluated = json.loads(command("evaluate", trained / "run", trained / "held.csv", "--json")[1])
    for metrics in (result["metrics"], result["test"], evaluated["metrics"]):
        assert metrics == pytest.approx(result["metrics"] | expected, rel=1e-4)
    assert evaluated["intervals"]["chrf"] == result["intervals"]["evaluations"]["held"]["chrf"]
    assert HELD[0]["target"] in (trained / "run" / "report.html").read_text()
    assert "chrf" in (trained / "run" / "model" / "README.md").read_text()


def test_the_adapter_covers_both_stacks_and_opens_with_peft(trained):
    adapted = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(trained / "run" / "adapter")
    moved = [name for name, weight in adapted.named_parameters() if "lora_B" in name and weight.any()]
    assert len(moved) == 2 * 6 + 2 * 10
    merged = tiny_pairs.stock_loss(stock(trained / "run" / "model"), HELD)
    assert tiny_pairs.stock_loss(adapted, HELD).item() == pytest.approx(merged.item(), rel=1e-4)


def test_predict_writes_a_row_for_each_and_follows_the_flags(trained, command, tmp_path):
    rows = plain.write_csv(
        tmp_path / "in.csv", [{"id": at, "source": row["source"] * (at != 2)} for at, row in enumerate(HELD)]
    )
    status, _, shown = command(
        "predict", trained / "run", rows, "--out", tmp_path / "o.csv", "--beams", 3, "--max-new-tokens", 4
    )
    expected = stock_texts(stock(trained / "run" / "model"), HELD, num_beams=3, max_new_tokens=4)
    written = [row["prediction"].lstrip("'") for row in csv.DictReader((tmp_path / "o.csv").read_text().splitlines())]
    assert (status, written) == (0, [*expected[:2], "", *expected[3:]])
    assert "cut off at 4 tokens" in shown


def test_a_published_models_own_decoding_holds(tmp_path):
    model = tiny_pairs.model("bart").eval()
    model.generation_config.update(num_beams=2, no_repeat_ngram_size=1, max_length=7, forced_bos_token_id=0)
    model.save_pretrained(tmp_path)
    tiny.tokenizer("roberta").save_pretrained(tmp_path)
    assert truestep.load(tmp_path).predict([row["source"] for row in HELD]) == stock_texts(model, HELD)


def test_inspect_marks_the_target_and_warns_of_what_cannot_be_written(t5, command, tmp_path):
    rows = plain.write_csv(
        tmp_path / "rows.csv", [{"source": "the red cat", "target": "a dog"}, {"source": "a cat", "target": "猫"}]
    )
    _, out, shown = command("inspect", rows, "--model", t5)
    assert "seq2seq" in out
    assert "  [CLS] the red cat [SEP]\n  «[CLS] a dog [SEP]»" in out
    assert "lacks characters of 1 of 2 targets" in shown


def columns_of(names, known="seq2seq", **asked):
    sentences = [row["source"] + " and the very late parcel" for row in tiny_pairs.rows(24)]
    fixed = {"id": None, "topic": "news", "origin": "a wire service"}
    rows = [
        {name: fixed.get(name, sentences[4 * at + row]) or row for at, name in enumerate(names)} for row in range(4)
    ]
    schema = read_first(rows, ColumnSettings(**asked), Schema(known)).schema
    return schema.task, *schema.text, schema.label


@pytest.mark.parametrize(
    ("names", "asked", "expected"),
    [
        (["id", "dialogue", "summary", "topic"], {}, ("dialogue", "summary")),
        (["article", "highlights", "id"], {"known": ""}, ("article", "highlights")),
        (["instruction", "input", "output"], {}, ("instruction", "input", "output")),
        (["context", "question", "answer"], {}, ("question", "context", "answer")),
        (["translation.de", "translation.en"], {"text": "translation.en"}, ("translation.en", "translation.de")),
        (["de", "en", "id"], {"label": "de"}, ("en", "de")),
        (["text", "topic"], {}, ("text", "topic")),
    ],
)
def test_columns(names, asked, expected):
    assert columns_of(names, **asked) == ("seq2seq", *expected)


def test_the_direction_of_a_translation_is_not_guessed():
    with pytest.raises(truestep.InputError, match="Name the source with --text, and the target with --label"):
        columns_of(["de", "en"])


def test_without_such_a_model_a_file_with_classes_is_read_as_ever():
    assert columns_of(["text", "summary", "topic"], known="") == ("classification", "text", "topic")


def test_what_does_not_combine_is_refused_with_the_reason(t5, trained, saved_model, command, tmp_path):
    train, out = ["--train", trained / "train.csv"], ["--out", tmp_path / "out"]
    classes = ["--train", plain.write_csv(tmp_path / "classes.csv", plain.rows())]
    for arguments, reason in [
        (["compress", "--model", t5, *train, *out], "single stack of blocks"),
        (["pretrain", "--model", t5, *train, *out], "no objective for one"),
        (["export", t5, "--format", "onnx", *out], "no single graph"),
        (["bench", t5], "one forward pass"),
        (["finetune", "--model", t5, *classes, *out, "--task", "classification"], "--task seq2seq"),
        (["finetune", "--model", t5, *train, *out, "--teacher", t5, "--teacher-hidden-weight", 1], "hidden states"),
        (["finetune", "--model", t5, *train, *out, "--max-target-length", 2], "--max-target-length 2 leaves no room"),
        (["finetune", "--model", saved_model(), *train, *out, "--task", "seq2seq"], "cannot be an encoder-decoder"),
        (["finetune", "--model", saved_model(), *classes, *out, "--max-target-length", 9], "is for an encoder-decoder"),
    ]:
        status, _, shown = command(*arguments)
        assert (status, reason in shown) == (2, True), shown


def test_a_missing_extra_is_named_before_training(t5, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu.metrics", None)
    with pytest.raises(truestep.InputError, match=r"\.\[seq2seq\]"):
        truestep.finetune(model=t5, train=ROWS, eval=HELD, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_trainer_still_takes_an_encoder_decoder_as_it_is_written():
    model, tokenizer = tiny_pairs.model(dropout_rate=0), tiny.tokenizer("roberta")
    start, expected = plain.snapshot(model), plain.sgd_step(model, tiny_pairs.stock_loss(model, ROWS))
    batch = tokenizer(*[[row["source"] for row in ROWS]], text_target=[row["target"] for row in ROWS], padding=True)
    batch["labels"] = torch.tensor(batch["labels"]).masked_fill(torch.tensor(batch["labels"]) == 1, -100)
    items = [{name: torch.as_tensor(values[row]) for name, values in batch.items()} for row in range(len(ROWS))]
    model.zero_grad()
    truestep.Trainer(model, train_dataset=items, steps=1, **plain.SGD).train()
    assert plain.update_error(start, plain.snapshot(model), expected) < 1e-4
