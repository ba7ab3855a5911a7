"""What is saved is what trained: stock libraries give our predictions, and a starting model is known by its values."""

import json
import shutil
from pathlib import Path

import case_models
import numpy as np
import plain
import pytest
import tiny
import tiny_pairs
import torch
import transformers
from case_models import CASES

import truestep
from truestep.tasks.table import TASKS

CAUSAL = transformers.AutoModelForCausalLM
TEXTS = [row["text"] for row in plain.rows(4, seed=5)]
SEARCH = [
    {"query": one["text"], "positive": two["text"]}
    for one, two in zip(plain.rows(6), plain.rows(6, seed=1), strict=True)
]
PAIRS = [{"prompt": row["query"], "chosen": row["positive"], "rejected": "no"} for row in SEARCH]
PASSAGE = "the red cat is lost and the dog is late"


def stock_logits(folder, auto, *texts):
    model, tokenizer = auto.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return model.config, tokenizer, model(**tokenizer(*texts, return_tensors="pt"))


def classes(folder):
    return [one["label"] for one in transformers.pipeline("text-classification", folder)(TEXTS)], TEXTS


def label_sets(folder):
    found = transformers.pipeline("text-classification", folder, top_k=None)(TEXTS)
    return [sorted(one["label"] for one in labels if one["score"] > 0.5) for labels in found], TEXTS


def values(folder, inputs=TEXTS):
    auto = transformers.AutoModelForSequenceClassification
    found = [stock_logits(folder, auto, *np.ravel(one).tolist())[2].logits.item() for one in inputs]
    return pytest.approx(found, abs=1e-5), inputs


def choices(folder):
    model, options = transformers.AutoModelForMultipleChoice.from_pretrained(folder), ["red", "a bad film", "money"]
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        [TEXTS[0]] * 3, options, padding=True, return_tensors="pt"
    )
    best = model(**{name: value[None] for name, value in batch.items()}).logits.argmax()
    return [options[best]], [{"text": TEXTS[0], "choices": options}]


def tags(folder):
    config, _, output = stock_logits(folder, transformers.AutoModelForTokenClassification, PASSAGE)
    return [" ".join(config.id2label[one] for one in output.logits[0, 1:-1].argmax(-1).tolist())], [PASSAGE.split()]


def answers(folder):
    _, _, output = stock_logits(folder, transformers.AutoModelForQuestionAnswering, "where", PASSAGE)
    sums = output.start_logits[0, 3:-1, None] + output.end_logits[0, None, 3:-1]
    first, last = divmod(int(sums.masked_fill(torch.ones_like(sums).tril(-1).bool(), -torch.inf).argmax()), len(sums))
    text, start = " ".join(PASSAGE.split()[first : last + 1]), len(" ".join([*PASSAGE.split()[:first], ""]))
    return [{"text": text, "start": start, "end": start + len(text)}], [("where", PASSAGE)]


def vectors(folder):
    from sentence_transformers import SentenceTransformer

    return pytest.approx(SentenceTransformer(folder, device="cpu").encode(TEXTS), abs=1e-5), TEXTS


def ranks(folder):
    from sentence_transformers import CrossEncoder

    pairs = [(text, "yes") for text in TEXTS]
    return pytest.approx(CrossEncoder(folder, device="cpu").predict(pairs).tolist(), abs=1e-5), pairs


def replies(folder):
    model, tokenizer = CAUSAL.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": TEXTS[0]}], add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
    return [tokenizer.decode(new).removesuffix("<|im_end|>").rstrip()], TEXTS[:1]


def targets(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    output = model.generate(**tokenizer(TEXTS[0], return_tensors="pt"), max_new_tokens=5)
    return [tokenizer.decode(output[0], skip_special_tokens=True)], TEXTS[:1]


ANSWERED = {"question": "where", "context": PASSAGE, "answers": [{"text": "lost", "answer_start": 15}]}
STOCK = {
    "classification": (tiny.save, plain.rows(), classes),
    "multilabel": (tiny.save, plain.rows(task="multilabel"), label_sets),
    "regression": (tiny.save, plain.rows(task="regression"), values),
    "multiple-choice": (tiny.save, plain.rows(task="multiple-choice"), choices),
    "tokens": (tiny.save, [{"tokens": ["red", "cat", "is"], "ner_tags": ["B-A", "B-B", "O"]}] * 2, tags),
    "qa": (tiny.save, [ANSWERED] * 2, answers),
    "rerank": (tiny.save, [row | {"negative": "no"} for row in SEARCH], ranks),
    "embedding": (tiny.save, SEARCH, vectors),
    "reward": (tiny.save, PAIRS, lambda folder: values(folder, [(text, "yes") for text in TEXTS])),
    "chat": (case_models.chat, CASES / "messages.jsonl", replies),
    "preference": (case_models.chat, PAIRS, replies),
    "grpo": (case_models.chat, [{"prompt": text} for text in TEXTS], replies),
    "on-policy": (case_models.chat, [{"prompt": text} for text in TEXTS], replies),
    "seq2seq": (tiny_pairs.save, tiny_pairs.rows(), targets),
}


@pytest.mark.parametrize("task", [task for task in TASKS if not task.startswith("image-")])  # Those have their own.
def test_stock_libraries_give_our_predictions(task, tmp_path):
    save, rows, stock = STOCK[task]
    start = save(tmp_path / "start")
    sampling = {
        "grpo": {"reward": lambda completions: list(map(len, completions)), "max_new_tokens": 4},
        "on-policy": {"teacher": start, "on_policy": True, "max_new_tokens": 4},
    }
    settings = {"task": task, "holdout": 0, "steps": 2, **sampling.get(task, {})}
    result = truestep.finetune(model=start, train=rows, out=tmp_path / "run", **settings)
    (expected, inputs), predictor = stock(str(result.model)), truestep.load(result.model)
    predictor.max_new_tokens = 5
    found = predictor.predict(inputs)
    assert (np.stack(found) if task == "embedding" else found) == expected


def embedder(folder, similarity, normalizes, pooling="mean"):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = tiny.save(folder.with_name("body"), hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    parts = [modules.Transformer(body), modules.Pooling(16, pooling), *[modules.Normalize()] * normalizes]
    model = SentenceTransformer(modules=parts, similarity_fn_name=similarity, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(
    ("similarity", "normalizes", "pooling", "scale"),
    [("dot", False, "mean", 1), ("cosine", False, "weightedmean", 20), ("euclidean", False, "mean_sqrt_len_tokens", 1)],
)
def test_an_embedders_similarity_holds(similarity, normalizes, pooling, scale, tmp_path, command):
    from sentence_transformers import SentenceTransformer

    model = embedder(tmp_path / "start", similarity, normalizes, pooling)
    result = truestep.finetune(
        model=tmp_path / "start", train=SEARCH, holdout=0, steps=1, out=tmp_path / "run", **plain.SGD
    )

    def logits(model):
        sides = (model(model.preprocess([row[name] for row in SEARCH]))["sentence_embedding"] for name in SEARCH[0])
        return scale * model.similarity(*sides)

    def loss(model):
        return torch.nn.functional.cross_entropy(logits(model), torch.arange(len(SEARCH)))

    body = model[0].auto_model
    assert plain.update_error(plain.snapshot(body), plain.weights(result.out), plain.sgd_step(body, loss(model))) < 1e-4
    saved = SentenceTransformer(str(result.model), device="cpu")
    assert (saved.similarity_fn_name, len(saved)) == (similarity, 2)
    assert np.stack(truestep.load(result.model).predict(TEXTS)) == vectors(str(result.model))[0]
    file = plain.write_csv(tmp_path / "rows.csv", SEARCH)
    metrics = json.loads(command("evaluate", result.out, file, "--json")[1])["metrics"]
    assert metrics["loss"] == pytest.approx(loss(saved).item(), rel=1e-3)


def test_a_routers_bias_stays_in_fp32(tmp_path):
    shape = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 1}
    model = tiny.model("glm4_moe", CAUSAL, head_dim=8, **shape)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    model.get_buffer(name).copy_(7 + torch.arange(4) / 1000)
    start, rows = case_models.save(tmp_path / "start", model, tiny.tokenizer("llama")), CASES / "messages.jsonl"
    result = truestep.finetune(model=start, train=rows, holdout=0, steps=1, save_dtype="bf16", out=tmp_path / "run")
    saved = plain.weights(result.out)
    assert torch.equal(saved.pop(name), model.get_buffer(name))
    stock = CAUSAL.from_pretrained(start, dtype=torch.bfloat16).state_dict()
    assert all(tensor.dtype == (stock[key].dtype if key in stock else torch.bfloat16) for key, tensor in saved.items())


def test_the_same_weights_in_other_files_are_the_same_model(tmp_path, command):
    start, pairs = case_models.chat(tmp_path / "start"), CASES / "pairs.jsonl"
    model = CAUSAL.from_pretrained(start, dtype=torch.bfloat16)
    model.save_pretrained(start)
    truestep.finetune(model=start, train=pairs, holdout=0, steps=2, stop_after=1, lora_rank=2, out=tmp_path / "run")
    Path(start, "model.safetensors").unlink()
    model.float().save_pretrained(start, max_shard_size="10kB")
    assert truestep.finetune(out=tmp_path / "run", resume=True).complete
    assert command("evaluate", tmp_path / "run", pairs)[0] == 0
    model.model.norm.weight.data[0] += 1e-6
    model.save_pretrained(start, max_shard_size="10kB")
    assert "Its weights have changed" in command("evaluate", tmp_path / "run", pairs)[2]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a folder into a hub cache of its own, as "owner/model", and returns the cache's folder for that."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    home = tmp_path / "hub" / "models--owner--model"

    def put(folder, without):
        shutil.copytree(folder, home / "snapshots" / ("a" * 40), ignore=shutil.ignore_patterns(without))
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text("a" * 40)
        return home

    return put


@pytest.mark.parametrize("file", ["modules.json", "chat_template.jinja"])
def test_a_partial_cache_is_refused_and_a_whole_one_works_offline(file, cached, tmp_path):
    is_chat = "chat" in file
    case_models.chat(tmp_path / "start") if is_chat else embedder(tmp_path / "start", "cosine", True, "cls")
    home = cached(tmp_path / "start", without=file)
    how = {"model": "owner/model", "train": CASES / "messages.jsonl" if is_chat else SEARCH, "holdout": 0, "steps": 0}
    with pytest.raises(truestep.InputError, match=f"the hub cannot be reached.*{file}"):
        truestep.finetune(out=tmp_path / "refused", **how)
    (mark := home / ".no_exist" / ("a" * 40) / file).parent.mkdir(parents=True)
    mark.touch()
    assert truestep.finetune(out=tmp_path / "without", **how).complete
    mark.unlink()
    shutil.copy(tmp_path / "start" / file, home / "snapshots" / ("a" * 40))
    saved = truestep.finetune(out=tmp_path / "whole", **how).model
    assert ("im_start" if is_chat else 'cls_token": true') in (
        saved / (file if is_chat else "1_Pooling/config.json")
    ).read_text()


def test_an_onnx_folder_samples_as_its_source_and_refuses_beams(tmp_path, command):
    start = case_models.chat(tmp_path / "start")
    assert command("export", start, "--format", "onnx", "--out", tmp_path / "onnx")[0] == 0
    source, graph = map(truestep.load, (start, tmp_path / "onnx"))
    for predictor in (source, graph):
        vars(predictor).update(max_new_tokens=4, temperature=0.8, top_p=0.9, seed=3)
    assert graph.predict(TEXTS) == (sampled := source.predict(TEXTS))
    graph.seed = 4
    assert graph.predict(TEXTS) != sampled
    vars(graph).update(temperature=0, top_p=1, seed=0, beams=2)
    with pytest.raises(truestep.InputError, match="--beams"):
        graph.predict(TEXTS)


def test_a_tokenizer_is_saved_with_the_trained_length_and_a_later_run_reads_whole_texts(saved_model, tmp_path):
    first = truestep.finetune(model=saved_model(), train=plain.rows(), max_length=6, steps=1, out=tmp_path / "first")
    assert transformers.AutoTokenizer.from_pretrained(first.model).model_max_length == 6
    stock = transformers.pipeline("text-classification", str(first.model))(TEXTS, truncation=True)
    ours = truestep.load(first.model).predict(TEXTS, details=True)
    assert [one["score"] for one in stock] == pytest.approx([one.confidence for one in ours], abs=1e-5)
    second = truestep.finetune(model=first.model, train=plain.rows(seed=1), steps=1, out=tmp_path / "second")
    assert truestep.load(second.model).schema.max_length == tiny.config().max_position_embeddings


def test_a_tagger_s_card_shows_a_call_that_gives_its_entities(saved_model, tmp_path):
    result = truestep.finetune(model=saved_model(), train=STOCK["tokens"][1], lr=0.01, epochs=20, out=tmp_path)
    *setup, call = (
        (result.model / "README.md").read_text().partition("```python")[2].partition("```")[0].strip().split("\n")
    )
    exec("\n".join(setup), names := {"MODEL": result.model})
    (found,) = eval(call.replace("A text", "red cat is"), names)
    assert [(one["label"], one["text"]) for one in found] == [("A", "red"), ("B", "cat")]


def test_evaluate_returns_what_the_command_prints(command, saved_model, tmp_path):
    rows, file = plain.rows(seed=1), plain.write_csv(tmp_path / "rows.csv", plain.rows(seed=1))
    out = truestep.finetune(model=saved_model(), train=plain.rows(), steps=1, out=tmp_path / "run").out
    printed = json.loads(command("evaluate", out, file, "--json", "--max-length", 8)[1])
    assert truestep.evaluate(out, file, max_length=8) == printed
    assert truestep.evaluate(out, rows, max_length=8, mistakes=tmp_path / "doubts.csv") == printed
