"""Encoder-decoders: their languages, their end token, and those that have two configs."""

import csv
import json

import case_models
import plain
import pytest
import tiny
import tiny_pairs
import torch
import transformers
from case_models import CASES

import truestep

ENGLISH = ["The gate is open.", "We sow beans in May."]


def stock_tokens(folder, texts, most=6):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    output = model.generate(**tokenizer(texts, return_tensors="pt", padding=True), max_new_tokens=most)
    return tokenizer, output


@pytest.mark.parametrize(
    ("kind", "start", "german", "at"),
    [
        ("nllb", {"forced": "fra_Latn", "src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}, "deu_Latn", 1),
        ("nllb", {"src_lang": "fra_Latn"}, "deu_Latn", 1),
        ("mbart50", {"forced": "fr_XX"}, "de_DE", 1),
        ("mbart", {}, "de_DE", 0),
    ],
)
def test_the_saved_model_writes_the_language_that_it_trained_on(kind, start, german, at, tmp_path):
    model = case_models.translator(tmp_path / "model", kind, **start)
    rows = {"train": CASES / "translation.jsonl", "text": "translation.en", "holdout": 0}
    result = truestep.finetune(model=model, steps=12, lr=1e-2, out=tmp_path / "run", **rows)
    tokenizer, output = stock_tokens(result.model, ENGLISH)
    assert tokenizer.convert_ids_to_tokens(output[:, at]) == [german] * 2
    assert (tokenizer.src_lang[:2], tokenizer.tgt_lang) == ("en", german)
    predictor = truestep.load(result.model)
    predictor.max_new_tokens = 6
    assert predictor.predict(ENGLISH) == [one.strip() for one in tokenizer.decode(output, skip_special_tokens=True)]


def test_flags_name_the_languages_and_rows_may_differ(tmp_path, command):
    model, out = case_models.translator(tmp_path / "model"), tmp_path / "run"
    rows = [{"source": "The gate is open.", "target": "Das Tor ist offen."}] * 2
    with pytest.raises(truestep.InputError, match="Give --target-lang"):
        truestep.finetune(model=model, train=rows, holdout=0, out=out)
    with pytest.raises(truestep.InputError, match="Did you mean deu_Latn"):
        truestep.finetune(model=model, train=rows, holdout=0, out=out, target_lang="deu_latin!")
    with pytest.raises(truestep.InputError, match="--target-lang has no effect"):
        truestep.finetune(model=case_models.t5(tmp_path / "t5"), train=rows, holdout=0, out=out, target_lang="de")
    truestep.finetune(model=model, train=rows, holdout=0, steps=0, out=out, source_lang="fr", target_lang="ita_Latn")
    tokenizer, output = stock_tokens(out / "model", ENGLISH)
    assert (tokenizer.src_lang, tokenizer.convert_ids_to_tokens(output[0, 1:2])) == ("fra_Latn", ["ita_Latn"])

    rows = [{"source": "a", "target": text, "tgt_lang": code} for code, text in (("de", "ja"), ("fr", "oui"))]
    truestep.finetune(model=model, train=rows, holdout=0, steps=60, lr=1e-2, out=out, overwrite=True)
    assert truestep.load(out).predict([{"source": "a", "tgt_lang": code} for code in ("fr", "de")]) == ["oui", "ja"]


def test_added_tokens_stay_in_the_text(tmp_path, command):
    model, file = case_models.t5(tmp_path / "model", ["<crop>", "<month>"]), CASES / "marked-targets.csv"
    how = {"holdout": 0, "epochs": 120, "lr": 1e-2, "batch_size": 8, "max_target_length": 40}
    truestep.finetune(model=model, train=file, out=tmp_path / "run", **how)
    assert command("predict", tmp_path / "run", file, "--out", tmp_path / "out.csv")[0] == 0
    first = next(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert first["prediction"].replace(" ", "") == "<crop>beans<month>May"


def two_configs(kind, folder):
    torch.manual_seed(0)
    if kind == "bert2bert":
        sides = (tiny.config("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0) for _ in "ed")
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*sides)
        return case_models.save(folder, transformers.EncoderDecoderModel(config), tiny.tokenizer("roberta"))
    side = tiny.config("qwen3").to_dict()
    side = {name: side[name] for name in side if "size" in name or name.startswith(("num_", "head_")) or "_id" in name}
    side.pop("chunk_size_feed_forward", None)
    config = transformers.T5GemmaConfig(encoder=side, decoder=dict(side), vocab_size=side["vocab_size"])
    return case_models.save(folder, transformers.T5GemmaForConditionalGeneration(config), tiny.tokenizer("gpt2"))


@pytest.mark.parametrize("kind", ["bert2bert", "t5gemma"])
def test_both_halves_train_and_each_target_ends(kind, tmp_path):
    start, rows = two_configs(kind, tmp_path / "model"), tiny_pairs.rows()
    result = truestep.finetune(model=start, train=rows, holdout=0, steps=1, out=tmp_path / "run", **plain.SGD)
    model, ours = map(transformers.AutoModelForSeq2SeqLM.from_pretrained, (start, result.model))
    for name in ("decoder_start_token_id", "pad_token_id"):
        setattr(model.config, name, getattr(ours.config, name))
    tokenizer, end = transformers.AutoTokenizer.from_pretrained(start), " [SEP]" * (kind == "t5gemma")
    sources, targets = [row["source"] for row in rows], [row["target"] + end for row in rows]
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    labels = batch.pop("labels")
    logits = model(**batch, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels)).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=1)
    assert plain.update_error(plain.snapshot(model), plain.snapshot(ours), plain.sgd_step(model, loss)) < 1e-4

    rows = [{"source": "the cat", "target": "red"}] * 2
    truestep.finetune(model=start, train=rows, holdout=0, steps=30, lr=2e-2, out=tmp_path / "stops")
    tokenizer, output = stock_tokens(tmp_path / "stops" / "model", ["the cat"], most=20)
    assert tokenizer.convert_ids_to_tokens(output[0, -2:]) == ["red", "[SEP]"]
    assert truestep.load(tmp_path / "stops").predict("the cat") == "red"


def test_f1_counts_characters_in_chinese(tmp_path, command):
    how = {"holdout": 0, "epochs": 40, "lr": 3e-3, "batch_size": 6, "dropout": 0, "out": tmp_path / "run"}
    truestep.finetune(model=case_models.chinese(tmp_path / "model"), train=CASES / "zh-train.jsonl", **how)
    metrics = json.loads(command("evaluate", tmp_path / "run", CASES / "zh-eval.jsonl", "--json")[1])["metrics"]
    assert (metrics["f1"], metrics["exact_match"]) == (pytest.approx(0.8730, abs=1e-4), 0)


def test_rouge_reads_any_script_and_is_the_librarys_for_english():
    from rouge_score.rouge_scorer import RougeScorer

    from truestep.tasks.scores.texts import text_scorer

    def rouge1(text, reference):
        return text_scorer([text], [reference])([0])["rouge1"]

    english = "The cats weren't running_fast, at 3.5 km/h!", "A cat was not running fast at 3 km."
    assert rouge1(*english) == RougeScorer(["rouge1"], use_stemmer=True).score(*english[::-1])["rouge1"].fmeasure
    assert rouge1("schön grün", "schon grün") == rouge1("кот спит", "кот ест") == rouge1("猫睡", "猫吃") == 0.5
    assert rouge1("हिन्दी भाषा", "हिन्दी बोली") == 0.5
