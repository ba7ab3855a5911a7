"""Corpora, hard negatives, rerankers, teachers, short vectors and dense layers, against sentence-transformers."""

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
import transformers
from parallel.layouts import LAYOUTS, run_job
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer, util
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from stages import read_first

import truestep
from truestep.core.errors import InputError
from truestep.readers.settings import ColumnSettings

SETTINGS = {**plain.SGD, "lr": 0.02, "holdout": 0, "device": "cpu", "epochs": 1, "dropout": 0}
_rng = random.Random(1)
TEXTS = list(dict.fromkeys(plain.sentence(_rng, 9) for _ in range(200)))
QUERIES, PASSAGES, CORPUS = TEXTS[:12], TEXTS[12:60], TEXTS[60:100]
TRIPLES = [{"query": QUERIES[at], "positive": PASSAGES[at], "negative": PASSAGES[at + 12]} for at in range(7)]
PAIRS = [{"query": QUERIES[at % 12], "positive": PASSAGES[at]} for at in range(17)]  # Five have two positives.
JUDGED = [{"query": QUERIES[at // 5], "passage": PASSAGES[at], "label": int(at % 5 < 1 + at // 15)} for at in range(30)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    body = modules.Transformer(tiny.save(folder / "body", initializer_range=0.3))
    layers = [body, modules.Pooling(16, "mean"), modules.Dense(16, 12), modules.Normalize()]
    SentenceTransformer(modules=layers, device="cpu").save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    auto = transformers.AutoModelForSequenceClassification
    return tiny.save(tmp_path_factory.mktemp("reranker"), "bert", auto, num_labels=1, initializer_range=0.5)


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def finetune(model, train, **settings):
        settings = SETTINGS | {"out": tmp_path / f"run{next(numbers)}"} | settings
        return truestep.finetune(model=model, train=train, **settings).out

    return finetune


@pytest.fixture
def files(tmp_path):
    tables = {
        "pairs": PAIRS,
        "judged": JUDGED,
        "corpus": [{"id": f"d{at}", "text": one} for at, one in enumerate(CORPUS)],
    }
    return {name: plain.write_csv(tmp_path / f"{name}.csv", rows) for name, rows in tables.items()}


@pytest.fixture
def scores(command):
    def evaluate(*arguments):
        status, out, err = command("evaluate", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return evaluate


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def logits(reranker, pairs):
    return CrossEncoder(str(reranker), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())


def error_against(model, loss, saved):
    return plain.update_error(plain.snapshot(model), plain.snapshot(saved), plain.sgd_step(model, loss, SETTINGS["lr"]))


def embedder_error(out, embedder, reranker, kind):
    model, columns = (
        SentenceTransformer(embedder, device="cpu").eval(),
        list(zip(*map(dict.values, TRIPLES), strict=True)),
    )

    def value(loss, labels=None):
        return loss([model.preprocess(list(texts)) for texts in columns], labels)

    ranking = losses.MultipleNegativesRankingLoss(model)
    loss = value(losses.MatryoshkaLoss(model, ranking, [12, 8, 4]) if kind == "matryoshka" else ranking)
    if kind == "teacher":
        taught = np.stack([logits(reranker, list(zip(columns[0], own, strict=True))) for own in columns[1:]], 1)
        distil = losses.DistillKLDivLoss(model, lambda a, b: util.pairwise_cos_sim(a, b) / 0.05, temperature=2.0)
        loss = 0.25 * loss + 0.75 * value(distil, torch.tensor(taught))
    return error_against(model, loss, SentenceTransformer(str(out / "model"), device="cpu"))


def reranker_error(out, reranker, rows=JUDGED, scale=1):
    model = CrossEncoder(reranker, device="cpu").eval()
    queries, passages, labels = zip(*map(dict.values, rows), strict=True)
    loss = BinaryCrossEntropyLoss(model)([list(queries), list(passages)], torch.tensor(labels) / scale)
    return error_against(model, loss, CrossEncoder(str(out / "model"), device="cpu"))


def flags_for(kind, reranker):
    return {
        "dense": {},
        "matryoshka": {"matryoshka": [8, 4]},
        "teacher": {"teacher": reranker, "teacher_weight": 0.75},
    }[kind]


@pytest.mark.parametrize("micro_batch_size", [2, 7])
@pytest.mark.parametrize("kind", ["dense", "matryoshka", "teacher"])
def test_an_embedder_s_update_is_that_of_the_whole_batch(run, embedder, reranker, kind, micro_batch_size):
    out = run(embedder, TRIPLES, micro_batch_size=micro_batch_size, **flags_for(kind, reranker))
    assert embedder_error(out, embedder, reranker, kind) < 1e-4


@pytest.mark.parametrize("micro_batch_size", [4, 30])
def test_a_reranker_s_update_is_that_of_the_whole_batch(run, reranker, micro_batch_size):
    out = run(reranker, JUDGED, micro_batch_size=micro_batch_size)
    assert json.loads((out / "result.json").read_text())["task"] == "rerank"
    assert reranker_error(out, reranker) < 1e-4
    pairs = [(row["query"], row["passage"]) for row in JUDGED]
    np.testing.assert_allclose(truestep.load(out).predict(pairs), CrossEncoder(str(out / "model")).predict(pairs), 1e-4)


def test_grades_are_scaled_onto_0_to_1(run, reranker):
    rows = [row | {"label": at % 4} for at, row in enumerate(JUDGED)]
    assert reranker_error(run(reranker, rows), reranker, rows, scale=3) < 1e-4


@pytest.mark.sample("ddp-teacher", "ddp-rerank")
@pytest.mark.parametrize("kind", ["matryoshka", "teacher", "rerank"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b", "deepspeed3"])
def test_on_two_processes(pool, embedder, reranker, files, scores, tmp_path, layout, kind):
    model, rows = (reranker, JUDGED) if kind == "rerank" else (embedder, TRIPLES)
    file, out = plain.write_csv(tmp_path / "rows.csv", rows), tmp_path / "run"
    settings = SETTINGS | LAYOUTS[layout] | {"micro_batch_size": 2, "eval": file, "corpus": files["corpus"], "out": out}
    pool.run(
        2,
        run_job,
        job="finetune",
        model=model,
        train=file,
        **settings | ({} if kind == "rerank" else flags_for(kind, reranker)),
    )
    assert (reranker_error(out, reranker) if kind == "rerank" else embedder_error(out, embedder, reranker, kind)) < 1e-4
    alone = scores(out, file, "--corpus", files["corpus"])["metrics"]
    assert json.loads((out / "result.json").read_text())["metrics"] == pytest.approx(alone, rel=1e-4)


def retrieval_scores(embedder, **options):
    corpus = {text: text for text in (*PASSAGES[:17], *CORPUS)}
    relevant = {query: {row["positive"] for row in PAIRS if row["query"] == query} for query in QUERIES}
    evaluator = InformationRetrievalEvaluator({one: one for one in QUERIES}, corpus, relevant, mrr_at_k=[57], **options)
    found = evaluator(SentenceTransformer(str(embedder), device="cpu"))
    names = {"mrr": "mrr@57", "recall_at_1": "recall@1", "recall_at_10": "recall@10", "ndcg_at_10": "ndcg@10"}
    return {ours: found[f"cosine_{theirs}"] for ours, theirs in names.items()}


def test_scores_against_a_corpus_are_the_evaluator_s_in_any_chunks(embedder, files, scores, monkeypatch, tmp_path):
    monkeypatch.setattr("truestep.tasks.search.best.PASSAGES_AT_ONCE", 7)
    monkeypatch.setattr("truestep.tasks.search.best._SCORES_AT_ONCE", 30)
    found = scores(embedder, files["pairs"], "--corpus", files["corpus"], "--mistakes", tmp_path / "wrong.jsonl")
    expected = retrieval_scores(embedder)
    assert {name: found["metrics"][name] for name in expected} == pytest.approx(expected)
    assert found["queries"] == 12

    model, texts = SentenceTransformer(embedder), [*PASSAGES[:17], *CORPUS]
    firsts = dict(zip(QUERIES, np.array(texts)[(model.encode(QUERIES) @ model.encode(texts).T).argmax(1)], strict=True))
    failing = {query: first for query, first in firsts.items() if {"query": query, "positive": first} not in PAIRS}
    assert {line["query"]: line["first"] for line in lines(tmp_path / "wrong.jsonl")} == failing


def test_each_width_is_scored(run, embedder, files, scores):
    out = run(embedder, PAIRS, matryoshka=[4])
    found, expected = (
        scores(out, files["pairs"], "--corpus", files["corpus"]),
        retrieval_scores(out / "model", truncate_dim=4),
    )
    assert [found["metrics"][f"{name}_4d"] for name in ("mrr", "ndcg_at_10")] == pytest.approx(
        [expected["mrr"], expected["ndcg_at_10"]]
    )


@pytest.fixture
def beir(tmp_path):
    (folder := tmp_path / "beir" / "qrels").mkdir(parents=True)
    passages = [{"_id": f"d{at}", "title": "", "text": text} for at, text in enumerate([*PASSAGES[:17], *CORPUS])]
    queries = [{"_id": f"q{at}", "text": text} for at, text in enumerate(QUERIES)]
    for name, rows in {"corpus": passages, "queries": queries}.items():
        (folder.parent / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in ("train", "test"):
        judgements = "".join(f"q{at % 12}\td{at}\t1\n" for at in range(17))
        (folder / f"{name}.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judgements}")
    return folder.parent


def test_beir_s_layout_is_read_and_a_judgement_of_an_unknown_passage_refused(run, embedder, beir, scores, command):
    found, expected = scores(embedder, beir)["metrics"], retrieval_scores(embedder)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert json.loads((run(embedder, beir, epochs=0) / "result.json").read_text())["test"] == pytest.approx(found)
    with (beir / "qrels" / "test.tsv").open("a") as file:
        file.write("q1\td999\t1\n")
    status, _, err = command("evaluate", embedder, beir)
    assert status == 2
    assert 'test.tsv, line 19: the passage "d999" is not in' in err


@pytest.mark.parametrize("column", ["corpus-id", "positive"])
@pytest.mark.parametrize(("judged_as", "listed_as"), [(float, int), (int, float)])
def test_an_id_that_became_a_float_names_the_same_passage(embedder, scores, tmp_path, column, judged_as, listed_as):
    rows = [{"query": QUERIES[at % 12], column: judged_as(at)} for at in range(17)]
    passages = [{"id": listed_as(at), "text": text} for at, text in enumerate([*PASSAGES[:17], *CORPUS])]
    file, corpus = plain.write_csv(tmp_path / "judged.csv", rows), plain.write_csv(tmp_path / "corpus.csv", passages)
    found, expected = scores(embedder, file, "--corpus", corpus)["metrics"], retrieval_scores(embedder)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_reranker_s_scores_are_the_evaluator_s(reranker, files, scores):
    samples = [
        {"query": query}
        | {
            side: [row["passage"] for row in JUDGED if (row["query"], row["label"]) == (query, label)]
            for label, side in enumerate(("negative", "positive"))
        }
        for query in QUERIES[:6]
    ]
    expected, found = CrossEncoderRerankingEvaluator(samples)(CrossEncoder(reranker)), scores(reranker, files["judged"])
    ours = [found["metrics"][name] for name in ("map", "mrr", "ndcg_at_10")]
    assert ours == pytest.approx([expected[name] for name in ("map", "mrr@10", "ndcg@10")])


def best(embedder, texts, count):
    model = SentenceTransformer(embedder)
    order = np.argsort(-model.encode(QUERIES) @ model.encode(texts).T)
    return {query: [texts[at] for at in row[:count]] for query, row in zip(QUERIES, order, strict=True)}


def reranked(reranker, query, texts):
    return [texts[at] for at in np.argsort(-logits(reranker, [(query, text) for text in texts]))]


def test_two_stages_are_scored_together(embedder, reranker, files, scores):
    flags = "--corpus", files["corpus"], "--rerank", reranker, "--top", 30
    found, ranks = scores(embedder, files["pairs"], *flags)["metrics"], []
    for query, order in best(embedder, [*PASSAGES[:17], *CORPUS], 57).items():
        order[:30] = reranked(reranker, query, order[:30])
        ranks.append(1 + min(order.index(row["positive"]) for row in PAIRS if row["query"] == query))
    assert found["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert found["mrr_before_rerank"] == pytest.approx(retrieval_scores(embedder)["mrr"])


@pytest.mark.parametrize("reranks", [False, True])
def test_predict_writes_each_query_s_best_passages(command, embedder, reranker, files, tmp_path, reranks):
    file, out = plain.write_csv(tmp_path / "asked.csv", [{"question": one} for one in QUERIES]), tmp_path / "found.csv"
    flags = "--corpus", files["corpus"], "--top", 3, "--out", out, *["--rerank", reranker] * reranks
    assert command("predict", embedder, file, *flags)[0] == 0
    expected = [
        (query, str(rank), f"d{CORPUS.index(text)}", text)
        for query, texts in best(embedder, CORPUS, 3).items()
        for rank, text in enumerate(reranked(reranker, query, texts) if reranks else texts, 1)
    ]
    with out.open() as written:
        assert [
            (row["question"], row["rank"], row["passage_id"], row["passage"]) for row in csv.DictReader(written)
        ] == expected


def test_hard_negatives_are_the_nearest_that_are_clearly_worse_and_train_as_given_ones(run, embedder, files):
    out = run(embedder, PAIRS, corpus=files["corpus"], hard_negatives=2)
    model, texts = SentenceTransformer(embedder), [*PASSAGES[:17], *CORPUS]
    mined = {line["query"]: line["negatives"] for line in lines(out / "hard-negatives.jsonl")}
    for query, alike in zip(QUERIES, model.encode(QUERIES) @ model.encode(texts).T, strict=True):
        least = min(alike[texts.index(row["positive"])] for row in PAIRS if row["query"] == query)
        assert mined[query] == [texts[at] for at in np.argsort(-alike) if alike[at] < least - 0.05 * abs(least)][:2]
    given = run(embedder, [row | {"negatives": mined[row["query"]]} for row in PAIRS])
    torch.testing.assert_close(plain.weights(out), plain.weights(given))


@pytest.mark.parametrize("kind", ["embedder", "reranker", "body"])
def test_held_out_queries_play_no_part_and_a_resume_mines_nothing(
    run, embedder, reranker, saved_model, kind, monkeypatch
):
    model = {"embedder": embedder, "reranker": reranker, "body": saved_model()}[kind]
    settings = {"hard_negatives": 2, "holdout": 0.25, "batch_size": 4}
    settings |= {"embedder": {"teacher": reranker}, "body": {"task": "rerank"}}.get(kind, {})
    whole, stopped = run(model, PAIRS, **settings), run(model, PAIRS, **settings, stop_after=1)
    mined = lines(whole / "hard-negatives.jsonl")
    trained = {row["positive"] for row in PAIRS if row["query"] in {line["query"] for line in mined}}
    assert len(mined) < 12
    assert {text for line in mined for text in line["negatives"]} <= trained
    for name in ("_mine", "open_reranker"):
        monkeypatch.delattr(f"truestep.jobs.candidates.{name}")
    truestep.finetune(out=stopped, resume=True, train=PAIRS)
    torch.testing.assert_close(plain.weights(stopped), plain.weights(whole))


def test_a_resume_notices_another_corpus(run, embedder, files):
    out = run(
        embedder, files["pairs"], eval=files["pairs"], holdout=None, corpus=files["corpus"], batch_size=4, stop_after=1
    )
    plain.write_csv(files["corpus"], [{"text": text} for text in CORPUS[1:]])
    with pytest.raises(InputError, match="corpus data has changed"):
        truestep.finetune(out=out, resume=True)


@pytest.mark.parametrize("no_merge", [False, True])
def test_dense_layers_train_beside_adapters(run, embedder, no_merge):
    out = run(embedder, TRIPLES, lora_rank=2, no_merge=no_merge)
    start, trained = (load_file(Path(one, "2_Dense/model.safetensors")) for one in (embedder, out / "adapter"))
    assert not torch.equal(start["linear.weight"], trained["linear.weight"])
    merged = SentenceTransformer(str(run(embedder, TRIPLES, lora_rank=2) / "model"))
    np.testing.assert_allclose(truestep.load(out).predict(QUERIES), merged.encode(QUERIES), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("pooling", "include_prompt"), [("mean", True), ("cls", True), ("max", False)])
def test_an_onnx_graph_gives_the_vector(command, tmp_path, pooling, include_prompt):
    import onnxruntime

    layers = [modules.Transformer(tiny.save(tmp_path / "body")), modules.Pooling(16, pooling, include_prompt)]
    model = SentenceTransformer(
        modules=[*layers, modules.Dense(16, 8), modules.Normalize()], prompts={"query": "where is "}
    )
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert command("export", tmp_path / "model", "--format", "onnx", "--out", tmp_path / "onnx")[0] == 0
    session, inputs = (
        onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"),
        dict(tiny.tokenizer()(QUERIES, padding=True)),
    )
    inputs |= {} if include_prompt else {"pooling_mask": inputs["attention_mask"]}
    np.testing.assert_allclose(session.run(["sentence_embedding"], inputs)[0], model.encode(QUERIES), atol=1e-5)
    found = truestep.load(tmp_path / "onnx").predict([{"query": text} for text in QUERIES])
    np.testing.assert_allclose(found, model.encode_query(QUERIES), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "train", "settings", "message"),
    [
        ("reranker", PAIRS, {}, "no query has both a better and a worse passage"),
        ("reranker", [row | {"label": 1} for row in JUDGED], {}, "no query has both"),
        ("reranker", JUDGED, {"matryoshka": [4]}, "no effect, since this task is rerank"),
        ("embedder", PAIRS, {"matryoshka": [13]}, "widths from 1 to 12"),
        ("embedder", PAIRS, {"hard_negatives": 1, "folds": 2, "holdout": None}, "--folds"),
        ("embedder", plain.rows(), {"hard_negatives": 1}, "is for search"),
        ("embedder", PAIRS[:1], {"hard_negatives": 1}, "found no passage"),
    ],
)
def test_refusals(run, embedder, reranker, kind, train, settings, message):
    with pytest.raises(InputError, match=message):
        run({"embedder": embedder, "reranker": reranker}[kind], train, **settings)


def test_flags_that_cannot_act_are_refused(command, embedder, reranker, files, tmp_path):
    out, corpus = ("--out", tmp_path / "out.csv"), ("--corpus", files["corpus"])
    assert "is no reranker" in command("evaluate", embedder, files["pairs"], "--rerank", embedder)[2]
    assert "--top has no effect" in command("evaluate", embedder, files["pairs"], "--top", 5)[2]
    assert "without --corpus" in command("predict", embedder, files["pairs"], *out, "--top", 5)[2]
    assert "cannot search a corpus" in command("predict", reranker, files["pairs"], *out, *corpus)[2]
    assert "would replace" in command("predict", embedder, files["pairs"], "--out", corpus[1], *corpus)[2]
    assert "pairs.csv: no query has both" in command("evaluate", reranker, files["pairs"])[2]


def test_a_published_reranker_predicts_for_the_pair(command, reranker, tmp_path):
    file = plain.write_csv(
        tmp_path / "rows.csv", [{"question": row["query"], "answer": row["positive"]} for row in PAIRS]
    )
    assert command("predict", reranker, file, "--out", tmp_path / "out.jsonl")[0] == 0
    expected = CrossEncoder(reranker).predict([tuple(row.values()) for row in PAIRS])
    np.testing.assert_allclose([line["prediction"] for line in lines(tmp_path / "out.jsonl")], expected, atol=1e-5)


def test_a_passage_in_another_case_is_the_same_passage(embedder, run):
    rows = [{"query": query, "positive": PASSAGES[at % 3]} for at, query in enumerate(QUERIES)]
    mixed = [row | {"positive": row["positive"].upper()} if at > 5 else row for at, row in enumerate(rows)]
    assert truestep.evaluate(embedder, mixed)["metrics"] == pytest.approx(truestep.evaluate(embedder, rows)["metrics"])
    torch.testing.assert_close(plain.weights(run(embedder, mixed)), plain.weights(run(embedder, rows)))


def test_no_output_replaces_a_file_of_the_data_set(command, embedder, beir):
    assert "would replace" in command("evaluate", embedder, beir, "--mistakes", beir / "corpus.jsonl")[2]
    flags = "--corpus", beir, "--out"
    assert "would replace" in command("predict", embedder, beir / "queries.jsonl", *flags, beir / "corpus.jsonl")[2]
    assert command("predict", embedder, beir / "queries.jsonl", *flags, beir / "found.csv")[0] == 0


@pytest.mark.parametrize(
    ("column", "name", "marks", "positives"),
    [
        ("doc_id", "rating", [5, 1, 2], [0]),
        ("positive", "label", [1, 0, 1], [0, 2]),
        ("passage", "label", [1, 0, -1], [0]),
        ("passage", "score", [0.9, "N/A", 0.1], [0]),
        ("passage", "is_correct", ["no", "yes", "no"], [1]),
    ],
)
def test_judgements_as_people_write_them(column, name, marks, positives):
    corpus = [{"id": f"d{2 - at}", "doc_id": f"d{at}", "document": "a.pdf", "text": CORPUS[at]} for at in range(3)]
    corpus = [{key: value for key, value in row.items() if column != "positive" or key != "id"} for row in corpus]
    rows = [
        {"query": "my card", column: CORPUS[at] if column == "passage" else f"d{at}", name: mark}
        for at, mark in enumerate(marks)
    ]
    records = read_first(rows, ColumnSettings(task="embedding", corpus=corpus)).records
    assert [record.target[0] for record in records] == [CORPUS[at] for at in positives]


@pytest.mark.slow
def test_an_onnx_graph_of_token_states_is_pooled_by_truestep(command, embedder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("truestep.models.onnx.POOLER", "none")
        assert command("export", embedder, "--format", "onnx", "--out", tmp_path / "onnx")[0] == 0
    loaded = truestep.load(tmp_path / "onnx")
    assert not loaded.model.gives_vectors
    np.testing.assert_allclose(loaded.predict(QUERIES), SentenceTransformer(embedder).encode(QUERIES), atol=1e-5)
