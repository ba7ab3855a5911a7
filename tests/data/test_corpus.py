import gzip
import json
import random
import threading
from functools import partial

import numpy as np
import pytest
import tiny
import tiny_text

from truestep.core.cache import build_once
from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.data.corpus import cache as corpus_cache
from truestep.data.corpus.cache import encode_in_pieces
from truestep.data.corpus.documents import Document, Documents
from truestep.data.corpus.sequences import load_corpus, read_corpus
from truestep.data.corpus.settings import CorpusSettings

TEXTS = ["the parcel is late", "refund", "my card was charged twice and the invoice is not good please"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "corpora"


def sequences(examples):
    return [examples[row].sequences[0].ids.tolist() for row in range(len(examples))]


def corpus(source, task="causal", length=8, tokenizer=None, **options):
    tokenizer = tokenizer or tiny.tokenizer("gpt2" if task == "causal" else "bert")
    return read_corpus(
        Documents([source], **options), Schema(task, max_length=length), tokenizer, causal=task == "causal"
    )


class Watched:
    """A tokenizer that remembers the longest text that it was given."""

    def __init__(self, plain):
        self.plain, self.longest = plain, 0

    def encode(self, text, **options):
        self.longest = max(self.longest, len(text))
        return self.plain.encode(text, **options)


def in_pieces(text, plain, size):
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    return [token for run in encode_in_pieces(Document("big.txt", pieces), plain) for token in run]


@pytest.mark.parametrize("kind", tiny_text.KINDS)
@pytest.mark.parametrize("separators", [(" ", "  ", "\n", ".\n\n"), (" ",), ("", "", ",")])
def test_a_long_text_gets_the_same_tokens_in_pieces_as_whole(kind, separators):
    text, plain = tiny_text.text(1, 6000, separators), Watched(tiny_text.tokenizer(kind).backend_tokenizer)
    assert in_pieces(text, plain, 997) == plain.plain.encode(text, add_special_tokens=False).ids
    assert plain.longest < len(text) / 3


@pytest.mark.parametrize("kind", tiny_text.KINDS)
@pytest.mark.parametrize("run", [" ", "7", "1234567", "the", "🙂", "\n"])
def test_a_long_repetition_gets_the_same_tokens_too(kind, run):
    text = tiny_text.text(2, 500) + run * (4001 // len(run)) + tiny_text.text(3, 500)
    plain = tiny_text.tokenizer(kind).backend_tokenizer
    assert in_pieces(text, plain, 701) == plain.encode(text, add_special_tokens=False).ids


def test_a_text_with_no_place_to_cut_is_refused(monkeypatch):
    monkeypatch.setattr(corpus_cache, "LONGEST_RUN", 5000)
    with pytest.raises(InputError, match=r"big\.txt: over 5,000 characters"):
        in_pieces("a" * 20_000, tiny.tokenizer().backend_tokenizer, 1000)


@pytest.mark.parametrize("kind", ["byte-level", "unsplit"])
@pytest.mark.parametrize("length", [2, 3, 7])
def test_causal_sequences_are_each_documents_cuts_and_its_end_is_a_target(kind, length):
    tokenizer = tiny_text.tokenizer(kind)
    texts = [tiny_text.text(seed, 1 + seed % 9) for seed in range(30)]
    expected = []
    for text in texts:
        ids = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
        cuts = [ids[start : start + length] for start in range(0, len(ids), length)]
        expected += [cut if len(cut) > 1 else ids[-2:] for cut in cuts]
    examples = corpus(texts, length=length, tokenizer=tokenizer)
    assert sequences(examples) == expected
    for example, ids in zip(examples, expected, strict=True):
        assert example.target.tolist() == ids[1:]
        assert example.sequences[0].read.tolist() == list(range(len(ids) - 1))
    assert sum(tokenizer.eos_token_id in example.target for example in examples) == len(texts)


def test_masked_sequences_are_the_stock_tokenizers_overflow():
    stock = tiny.tokenizer()(TEXTS, max_length=5, truncation=True, return_overflowing_tokens=True)
    assert sequences(corpus(TEXTS, "masked", 5)) == stock["input_ids"]


def test_every_format_gives_the_same_corpus(tmp_path, capsys):
    lines = "".join(json.dumps({"id": row, "text": text}) + "\n" for row, text in enumerate([*TEXTS, " "]))
    (tmp_path / "rows.jsonl").write_text(lines)
    (tmp_path / "rows.json.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "rows.csv").write_text("\n".join(["body", *TEXTS]))
    (tmp_path / "folder" / "more").mkdir(parents=True)
    (tmp_path / "folder" / ".DS_Store").write_bytes(b"\0\0\0\1")
    (tmp_path / "folder" / "a.txt").write_text(TEXTS[0], encoding="utf-16")
    (tmp_path / "folder" / "b.md.gz").write_bytes(gzip.compress(TEXTS[1].encode()))
    (tmp_path / "folder" / "more" / "c").write_text(TEXTS[2])
    pytest.importorskip("pandas").DataFrame({"text": TEXTS}).to_parquet(tmp_path / "rows.parquet")
    expected = sequences(corpus(TEXTS))
    for name in ("rows.jsonl", "rows.json.gz", "rows.csv", "rows.parquet", "folder"):
        assert sequences(corpus(tmp_path / name)) == expected, name
    assert "left out 1 document with no text" in capsys.readouterr().err


def test_long_and_short_documents_keep_their_order(tmp_path):
    texts = ["refund", tiny_text.text(0, 15_000), "late parcel"]
    tokenizer = tiny_text.tokenizer()
    expected = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    assert sequences(corpus(texts, length=10**6, tokenizer=tokenizer)) == expected


def test_the_cache_follows_content_and_tokenizer_but_not_name_or_length(tmp_path, cache, monkeypatch):
    for name, text in (("a.txt", "red dog"), ("b.txt", "red dog"), ("c.txt", "red cat")):
        (tmp_path / name).write_text(text)
    first = corpus(tmp_path / "a.txt")
    assert corpus(tmp_path / "c.txt").fingerprint != first.fingerprint
    assert sequences(corpus(tmp_path / "a.txt", tokenizer=tiny_text.tokenizer())) != sequences(first)
    monkeypatch.setattr(Documents, "__iter__", lambda self: pytest.fail("tokenised again"))
    assert corpus(tmp_path / "b.txt").fingerprint == first.fingerprint
    assert corpus(tmp_path / "a.txt", length=2).fingerprint != first.fingerprint


def test_a_failed_build_leaves_nothing_to_reuse(tmp_path, cache):
    (tmp_path / "rows.jsonl").write_text('{"text": "red"}\n' * 1500 + "{broken\n")
    with pytest.raises(InputError, match="line 1501"):
        corpus(tmp_path / "rows.jsonl")
    assert [path for path in cache.iterdir() if path.is_dir()] == []


def test_of_several_builders_one_fills_the_cache_and_all_see_it_whole(tmp_path):
    fills, seen, together = [], [], threading.Barrier(4)

    def fill(partial):
        fills.append(partial)
        threading.Event().wait(0.1)
        (partial / "tokens").write_text("whole")

    def build():
        together.wait()
        seen.append((build_once(tmp_path / "key", fill) / "tokens").read_text())

    threads = [threading.Thread(target=build) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(fills), seen) == (1, ["whole"] * 4)


@pytest.mark.sample("50-None", "50-0.5", "2-None")
@pytest.mark.parametrize(("size", "share", "held"), [(50, None, 5), (50, 0.5, 25), (2, None, 1), (21_000, None, 2000)])
def test_the_holdout_and_the_rest_make_up_the_corpus(size, share, held):
    texts = [str(number) for number in random.Random(0).sample(range(10**6), size)]
    settings, schema = (
        CorpusSettings(train=[[{"text": text} for text in texts]], text="text", holdout=share),
        Schema("causal", max_length=16),
    )
    splits, again, other = (
        load_corpus(settings, schema, tiny.tokenizer("gpt2"), seed, causal=True) for seed in (0, 0, 1)
    )
    holdout = sequences(splits.evals["holdout"])
    assert len(holdout) == held
    assert sorted(holdout + sequences(splits.train)) == sorted(sequences(splits.train.corpus))
    assert splits.train[len(splits.train) - 1].row == size - held - 1
    assert again.train.fingerprint == splits.train.fingerprint
    assert size == 2 or not np.array_equal(other.train.held, splits.train.held)


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", b" \n", {}, "holds no text"),
        ("a.bin", b"PAR1\x15\x04\0\0\x01\x02\x03" * 50, {}, r"a\.bin is not"),
        ("a.txt", b"red", {"text": "body"}, "plain text"),
        ("a.txt", b"red", {"holdout": 0.5}, "one sequence"),
        ("a.jsonl", b'{"text": ["red"]}', {}, "line 1: .* holds a list"),
        ("a.jsonl", b'{"premise": "a b", "hypothesis": "c d"}', {}, "Name one with --text"),
    ],
)
def test_bad_corpora_are_refused(tmp_path, name, content, settings, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        partial(load_corpus, causal=True)(
            CorpusSettings(train=tmp_path / name, **settings), Schema("causal", max_length=8), tiny.tokenizer("gpt2"), 0
        )


def test_the_holdout_takes_whole_documents():
    def words_on_both_sides(**given):
        rows = [{"text": f"{word} " * 22} for word in tiny.WORDS]
        settings, tokenizer = CorpusSettings(train=[rows], text="text", **given), tiny.tokenizer("gpt2")
        splits = load_corpus(settings, Schema("causal", max_length=8), tokenizer, 0, causal=True)
        assert 9 <= len(splits.evals["holdout"]) <= 12
        return set.intersection(
            *({ids[0] for ids in sequences(side)} for side in (splits.train, splits.evals["holdout"]))
        )

    assert not words_on_both_sides()
    assert words_on_both_sides(group="none")
