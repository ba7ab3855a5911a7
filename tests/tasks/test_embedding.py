"""The embedding task against plain PyTorch on the whole batch, and against sentence-transformers."""

import csv
import itertools
import json
import random
from pathlib import Path

import numpy as np
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from parallel.layouts import LAYOUTS, run_job
from stages import read_first

import truestep
from truestep.core.errors import InputError
from truestep.readers.settings import ColumnSettings
from truestep.serving.evaluate import evaluate
from truestep.tasks.embedding.pooler import Pooler
from truestep.tasks.embedding.retrieval import Embedded, Pair, RankScorer

SETTINGS = {**plain.SGD, "holdout": 0, "device": "cpu", "epochs": 1, "dropout": 0}


def make_rows(count=7, seed=0):
    """With a positive that two queries share, a query with two positives, and a negative that is a positive."""
    rng = random.Random(seed)
    rows = [
        {
            "query": plain.sentence(rng, 5),
            "positive": plain.sentence(rng),
            "negative": plain.sentence(rng) * (at % 3 > 0),
        }
        for at in range(count)
    ]
    rows[1]["positive"], rows[3]["query"], rows[4]["negative"] = (
        rows[0]["positive"],
        rows[2]["query"],
        rows[3]["positive"],
    )
    return rows


ROWS = make_rows()


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def finetune(model, train=ROWS, **settings):
        settings = SETTINGS | {"out": tmp_path / f"run{next(numbers)}"} | settings
        return truestep.finetune(model=model, train=train, **settings).out

    return finetune


def mean_vectors(model, tokenizer, texts):
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    mask = inputs.attention_mask[..., None]
    return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)


def whole_batch_loss(queries, passages, rows, temperature=0.05):
    """`queries` and `passages` embed a list of texts."""
    texts = [row["positive"] for row in rows] + [row["negative"] for row in rows if row["negative"]]
    logits = F.cosine_similarity(queries([row["query"] for row in rows])[:, None], passages(texts), dim=-1)
    positives = {(row["query"], row["positive"]) for row in rows}
    excluded = [
        [at != own and (row["query"], text) in positives for at, text in enumerate(texts)]
        for own, row in enumerate(rows)
    ]
    logits = (logits / temperature).masked_fill(torch.tensor(excluded), -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(rows)))


def plain_update(folder, temperature=0.05):
    """The loss, and the weights before and after."""
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def embed(texts):
        return mean_vectors(model, tokenizer, texts)

    loss = whole_batch_loss(embed, embed, ROWS, temperature)
    return loss.item(), plain.snapshot(model), plain.sgd_step(model, loss)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {"micro_batch_size": 2}),
        ("bert", {"similarity_temperature": 0.2}),
        ("llama", {"micro_batch_size": 2, "gradient_checkpointing": True}),
        ("distilbert", {"micro_batch_size": 2, "no_packing": True}),
    ],
)
def test_an_update_is_that_of_the_whole_batch(run, saved_model, monkeypatch, kind, settings):
    monkeypatch.setattr("truestep.tasks.search.best._SCORES_AT_ONCE", 40)
    out = run(saved_model(kind), **settings)
    loss, start, expected = plain_update(saved_model(kind), settings.get("similarity_temperature", 0.05))
    assert plain.update_error(start, plain.weights(out), expected) < 1e-4
    assert plain.log(out)[0]["loss"] == pytest.approx(loss, rel=1e-4)
    execution = json.loads((out / "result.json").read_text())["execution"]
    assert execution == ("padded" if "no_packing" in settings else "packed")


@pytest.mark.sample("ddp")
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b", "deepspeed3"])
def test_the_negatives_span_the_processes(pool, saved_model, tmp_path, layout):
    settings = SETTINGS | LAYOUTS[layout] | {"micro_batch_size": 2, "eval": ROWS, "out": tmp_path}
    pool.run(2, run_job, job="finetune", model=saved_model(), train=ROWS, **settings)
    _, start, expected = plain_update(saved_model())
    assert plain.update_error(start, plain.weights(tmp_path), expected) < 1e-4
    alone = evaluate(tmp_path, ROWS, ColumnSettings())["metrics"]
    assert json.loads((tmp_path / "result.json").read_text())["metrics"] == pytest.approx(alone, rel=1e-4)


def test_with_dropout_one_micro_batch_and_several_take_the_same_update(run, saved_model):
    one, several = (plain.weights(run(saved_model(), dropout=0.2, micro_batch_size=size)) for size in (7, 2))
    _, start, without_dropout = plain_update(saved_model())
    assert plain.update_error(start, several, one) < 1e-4
    assert plain.update_error(start, several, without_dropout) > 0.1


def test_the_second_pass_makes_the_first_one_s_vectors_where_dropout_is_not_keyed(
    run, saved_model, monkeypatch, capsys
):
    made, pool = [], Pooler.forward
    monkeypatch.setattr(Pooler, "forward", lambda *given: made.append(pool(*given)) or made[-1])
    monkeypatch.setattr("truestep.models.keyed.KeyedDropout.wrappers", lambda _: iter(()))
    run(saved_model(), dropout=0.2, micro_batch_size=2, no_packing=True)
    assert "cannot be keyed" in capsys.readouterr().err
    made = made[: max(at for at, vectors in enumerate(made) if vectors.requires_grad) + 1][-8:]
    assert [vectors.requires_grad for vectors in made] == [False] * 4 + [True] * 4
    torch.testing.assert_close(made[:4], made[4:])


@pytest.mark.slow
def test_a_resumed_lora_run_ends_where_a_whole_one_does_and_peft_loads_its_adapter(run, saved_model):
    import peft

    settings = {"lora_rank": 2, "batch_size": 4, "dropout": 0.1}
    whole, stopped = run(saved_model(), **settings), run(saved_model(), **settings, stop_after=1)
    with pytest.raises(InputError, match="--similarity-temperature was"):
        truestep.finetune(out=stopped, resume=True, train=ROWS, similarity_temperature=0.1)
    truestep.finetune(out=stopped, resume=True, train=ROWS, micro_batch_size=1)
    assert plain.update_error(plain_update(saved_model())[1], plain.weights(stopped), plain.weights(whole)) < 1e-4
    adapted = peft.AutoPeftModelForFeatureExtraction.from_pretrained(whole / "adapter").eval()
    expected = F.normalize(mean_vectors(adapted, tiny.tokenizer(), ["my card"]))[0].detach()
    np.testing.assert_allclose(truestep.load(whole).predict("my card"), expected, atol=1e-5)


def test_an_adapter_that_is_saved_alone_keeps_the_pooling(run, tmp_path):
    folder = with_modules(tmp_path / "model", "Transformer", "Pooling", pooling={"pooling_mode": "cls"})
    merged, alone = (truestep.load(run(folder, lora_rank=2, no_merge=no_merge)) for no_merge in (False, True))
    np.testing.assert_allclose(alone.predict("my card"), merged.predict("my card"), atol=1e-5)


def published(folder, kind="bert", pooling="mean", include_prompt=True, **options):
    """A tiny model as sentence-transformers saves it."""
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(tiny.save(folder / "body", kind), max_seq_length=12)
    model = st.SentenceTransformer(
        modules=[body, modules.Pooling(16, pooling, include_prompt)], device="cpu", **options
    )
    model.save(str(folder / "published"), create_model_card=False)
    return model.eval(), str(folder / "published")


@pytest.mark.sample("bert-max-True", "llama-weightedmean-False")
@pytest.mark.parametrize(
    ("kind", "pooling", "include_prompt"),
    [
        ("bert", "cls", True),
        ("bert", "mean", False),
        ("bert", "max", True),
        ("llama", "lasttoken", True),
        ("llama", "weightedmean", False),
    ],
)
def test_the_model_s_own_pooling_prompts_and_length_are_followed_and_saved(
    run, tmp_path, kind, pooling, include_prompt
):
    prompts = {"query": "where is ", "document": "the story : ", "other": "please "}
    model, folder = published(tmp_path, kind, pooling, include_prompt, prompts=prompts, default_prompt_name="other")
    out = run(folder, micro_batch_size=3)

    def embedder(role):
        return lambda texts: model(model.preprocess(texts, prompt=prompts[role]))["sentence_embedding"]

    body, loss = model[0].model, whole_batch_loss(embedder("query"), embedder("document"), ROWS)
    assert plain.update_error(plain.snapshot(body), plain.weights(out), plain.sgd_step(body, loss)) < 1e-4

    saved, ours = type(model)(str(out / "model"), device="cpu"), truestep.load(out)
    texts = [row["positive"] for row in ROWS]
    np.testing.assert_allclose(ours.predict(texts), saved.encode(texts), atol=1e-5)
    np.testing.assert_allclose(ours.predict([{"query": text} for text in texts]), saved.encode_query(texts), atol=1e-5)
    np.testing.assert_allclose(ours.predict({"passage": texts[0]}), saved.encode_document(texts[0]), atol=1e-5)


def test_a_chat_model_without_a_padding_token_is_saved_to_read_plain_text(run, tmp_path):
    st = pytest.importorskip("sentence_transformers")
    folder = tiny.save(tmp_path / "chat", "llama", transformers.AutoModelForCausalLM, pad_token_id=None)
    tokenizer = tiny.tokenizer("llama")
    tokenizer.pad_token, tokenizer.chat_template = None, "{% for m in messages %}user {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    out, texts = run(folder), ["my card", "the parcel is very late"]
    expected = st.SentenceTransformer(str(out / "model"), device="cpu").encode(texts)
    np.testing.assert_allclose(truestep.load(out).predict(texts), expected, atol=1e-5)


def with_modules(folder, *kinds, pooling=None):
    tiny.save(folder)
    modules = [
        {"path": f"{at}_{kind}" * (at > 0), "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    if pooling is not None:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return str(folder)


@pytest.mark.parametrize(
    ("more", "pooling", "message"),
    [
        (["LayerNorm"], {}, "modules Transformer, Pooling, LayerNorm"),
        ([], {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "pools by cls and max"),
        ([], None, "1_Pooling/config.json in its modules.json"),
        ([], ["mean"], "damaged"),
    ],
)
def test_a_model_whose_vectors_would_be_others_is_refused(run, tmp_path, more, pooling, message):
    with pytest.raises(InputError, match=message):
        run(with_modules(tmp_path / "model", "Transformer", "Pooling", *more, pooling=pooling))


def test_other_tasks_start_from_a_search_model_as_from_any_body_and_it_from_theirs(run, tmp_path, saved_model):
    search_model = with_modules(tmp_path / "model", "Transformer", "Pooling", "Dense", pooling={})
    classifiers = [run(folder, plain.rows(), epochs=0, head_init="random") for folder in (search_model, saved_model())]
    torch.testing.assert_close(*map(plain.weights, classifiers), rtol=0, atol=0)
    torch.testing.assert_close(plain.weights(run(classifiers[0], epochs=0)), plain_update(saved_model())[1])


def test_the_commands_score_the_whole_file_and_write_its_vectors(command, saved_model, tmp_path):
    rows, out = make_rows(24), tmp_path / "run"
    rows[3]["query"] += " again"  # test_search.py has queries with several positives.
    file = plain.write_csv(tmp_path / "pairs.csv", rows)
    assert "task     embedding" in command("inspect", file, "--model", saved_model())[1]
    flags = ["--train", file, "--eval", file, "--out", out, "--micro-batch-size", 2, "--epochs", 1]
    assert command("finetune", "--model", saved_model(), *flags)[0] == 0
    model, tokenizer = transformers.AutoModel.from_pretrained(out / "model"), tiny.tokenizer()
    corpus = sorted({row[name] for row in rows for name in ("positive", "negative")} - {""})
    queries, passages = (
        F.normalize(mean_vectors(model, tokenizer, texts)).detach()
        for texts in ([row["query"] for row in rows], corpus)
    )
    ranks, losses = [], []
    for row, similarities in zip(rows, queries @ passages.T, strict=True):
        others = {other["positive"] for other in rows if other["query"] == row["query"]} - {row["positive"]}
        logits = torch.stack([similarities[at] for at, text in enumerate(corpus) if text not in others]) / 0.05
        own = similarities[corpus.index(row["positive"])] / 0.05
        ranks.append(int((logits >= own).sum()))
        losses.append(float(logits.logsumexp(0) - own))
    ranks = np.array(ranks)
    expected = {"loss": np.mean(losses), "mrr": np.mean(1 / ranks)}
    expected |= {"recall_at_1": np.mean(ranks == 1), "recall_at_10": np.mean(ranks <= 10)}
    expected["ndcg_at_10"] = np.mean((ranks <= 10) / np.log2(1 + ranks))
    assert json.loads((out / "result.json").read_text())["metrics"] == pytest.approx(expected, rel=1e-4)
    assert json.loads(command("evaluate", out, file, "--json")[1])["metrics"] == pytest.approx(expected, rel=1e-4)
    assert f"rank {ranks.max()}:" in (out / "report.html").read_text()
    assert "SentenceTransformer(MODEL)" in (out / "model/README.md").read_text()

    loaded, mixed = truestep.load(out), [{"query": "the cat"}, {"document": "a dog"}, {"document": "a red film"}]
    np.testing.assert_allclose(loaded.predict(mixed), [loaded.predict(one) for one in mixed], atol=1e-5)

    assert "a loss by itself" in command("compress", "--model", out, "--train", file, "--out", tmp_path / "small")[2]
    assert command("export", out, "--format", "dense", "--out", tmp_path / "copy")[0] == 0
    assert (tmp_path / "copy/modules.json").read_text() == (out / "model/modules.json").read_text()
    assert command("predict", out, file, "--out", tmp_path / "vectors.csv")[0] == 0
    with Path(tmp_path, "vectors.csv").open() as written:
        np.testing.assert_allclose(
            [json.loads(row["prediction"]) for row in csv.DictReader(written)], queries, atol=1e-5
        )


def test_a_model_that_gives_every_text_one_vector_ranks_each_positive_last():
    rows = [Embedded(Pair(f"q{at}", f"p{at}", (f"p{at}",)), np.ones((2, 1), dtype=np.float32)) for at in range(12)]
    assert RankScorer().metrics(RankScorer().collect(rows, None), 0) == pytest.approx(
        {"loss": np.log(12), "mrr": 1 / 12, "recall_at_1": 0, "recall_at_10": 0, "ndcg_at_10": 0}
    )


@pytest.mark.parametrize(
    "row",
    [
        {"Anchor": "my card", "Positive": "a card", "negative_1": "a dog", "negative_2": "a cat", "negative_3": ""},
        {"query": "my card", "pos": ["a card"], "neg": ["a dog", "a cat"]},
        {"question": " my card ", "positive": "a card", "hard_negatives": "['a dog' 'a cat']", "id": "7"},
    ],
)
def test_layouts(row):
    reading = read_first([row], ColumnSettings())
    assert reading.schema.task == "embedding"
    assert reading.records[0][:2] == (("my card",), ("a card", "a dog", "a cat"))


@pytest.mark.parametrize("values", [["0", "1"], ["True", "False"], ["yes", "no"], ["NOUN", "VERB"]])
def test_a_column_positive_that_holds_classes_is_still_read_as_them(values):
    rows = [{"query": row["positive"], "positive": values[at % 2]} for at, row in enumerate(ROWS)]
    assert read_first(rows, ColumnSettings()).schema.task == "classification"


def test_rows_with_labels_of_their_own_need_the_flag(capsys):
    rows = [row | {"label": "ab"[at % 2]} for at, row in enumerate(ROWS)]
    assert read_first(rows, ColumnSettings()).schema.task == "classification"
    assert "--task embedding" in capsys.readouterr().err
    assert len(read_first(rows, ColumnSettings(task="embedding")).records) == len(rows)


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (ROWS, {"method": "rdrop"}, "--method does not combine"),
        ([row | {"negative": ""} for row in ROWS], {"teacher": "other"}, "each row has one"),
        (ROWS, {"pooling": "mean"}, "pools as the model's own files say"),
        ([row | {"negative": ""} for row in ROWS], {"batch_size": 1}, "nothing to tell apart"),
        (plain.rows(), {"task": "embedding"}, 'needs the columns "query" and "positive"'),
        (plain.rows(), {"similarity_temperature": 0.1}, "no effect, since this task is classification"),
    ],
)
def test_refusals(run, saved_model, train, settings, message):
    with pytest.raises(InputError, match=message):
        run(saved_model(), train, **settings)
