import csv
import io
import json
import os
import random
from pathlib import Path

import pytest
import tiny
import tiny_text
import transformers
from stages import encode, read_first, read_unlabelled
from tokenizers import Regex, pre_tokenizers

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import show
from truestep.readers.layouts.span_tags import find_words
from truestep.readers.settings import ColumnSettings
from truestep.tasks.table import task_for

SENTENCES = [
    [("#", "O"), ("Ada", "B-PER"), ("King", "I-PER"), ('"', "O"), (",", "O")],
    [("#fog", "O"), ("in", "O"), ("Zürich", "B-LOC"), ("NA", "O")],
]


def conll(line="{word}\t{tag}", gap="\n", opening="", comment=""):
    blocks = (
        comment + "".join(line.format(word=word, tag=tag, n=n) + "\n" for n, (word, tag) in enumerate(sentence, 1))
        for sentence in SENTENCES
    )
    return opening + gap.join(blocks)


def json_lines(words, tags, form=list):
    return "".join(json.dumps({words: form(w for w, _ in s), tags: form(t for _, t in s)}) + "\n" for s in SENTENCES)


def read(tmp_path, content, name="train.txt", **flags):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    reading = read_first(tmp_path / name, ColumnSettings(**flags))
    assert reading.schema.task == "tokens"
    return [
        list(zip(words, (reading.schema.labels[tag] for tag in tags), strict=True))
        for words, tags, *_ in reading.records
    ]


@pytest.mark.parametrize("name", ["train.txt", "train.conll", "train.tsv"])
@pytest.mark.parametrize(
    "content",
    [
        conll(),
        conll().rstrip(),
        conll("{word}   {tag} "),
        conll(gap="\t\n"),
        conll(gap="\n\n\n", opening="\n"),
        conll().replace("\n", "\r\n").encode("utf-8-sig"),
        conll().encode("utf-16"),
        conll(opening="Token\tTag\n"),
        conll(comment="# newpar\n# text = a b\n"),
        conll("{word} NNP B-NP {tag}", opening="-DOCSTART- -X- -X- O\n\n", gap="\n-DOCSTART- -X- -X- O\n\n"),
        conll("{word} _ _ {tag}", comment="# id 7\n"),
        conll("{n}\t{word}\t{tag}\t_"),
        conll("{word} {tag}", comment="# newdoc\n"),
        conll("{word} {tag}", gap="# newdoc id = 2\n", comment="#sent_id=1\n# checked\n"),
        conll(comment="# newdoc id = a\n" + "# note = b\n" * 9),
        conll("{n}\t{word}\t{tag}\tO", comment="#\tsource\t[2020]\tweb\n"),
        conll("{n}\t{word}\t{tag}\tO", opening="id\ttoken\touter\ttag\n").replace("I-PER\tO", "I-PER\tB-LOC"),
        json_lines("tokens", "ner_tags"),
    ],
    ids=range(18),
)
def test_each_layout_is_recognised_without_flags(tmp_path, content, name):
    assert read(tmp_path, content, "train.jsonl" if content[:1] == "{" else name) == SENTENCES


def test_words_and_tags_may_be_texts_with_spaces(tmp_path):
    assert read(tmp_path, json_lines("text", "labels", " ".join), "train.jsonl") == SENTENCES


def test_another_column_can_be_the_tags(tmp_path, capsys):
    found = read(tmp_path, conll("{word} P{n} {tag}"), label="2")
    assert found[1] == [("#fog", "P1"), ("in", "P2"), ("Zürich", "P3"), ("NA", "P4")]
    assert "word is scored on its own" in capsys.readouterr().err
    assert read(tmp_path, conll("{word} P{n}"), task="tokens") == found


def test_conllu(tmp_path):
    rows = [("1-2", "im", "_"), ("1", "in", "ADP"), ("2", "dem", "DET"), ("3", "Bad Ems", "PROPN")]
    content = "# sent_id = 1\n" + "".join("\t".join([n, word, "_", tag, *"______"]) + "\n" for n, word, tag in rows)
    assert read(tmp_path, content, "train.conllu") == [[("in", "ADP"), ("dem", "DET"), ("Bad Ems", "PROPN")]]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (conll().replace("in\tO", "in"), "train.txt", 'line 8: "in" has 1 column, where other lines have 2'),
        (json_lines("words", "tags") + '{"words": ["a"], "tags": ["O", "O"]}', "a.jsonl", "line 3: 1 word and 2 tags"),
    ],
)
def test_a_word_without_its_tag_is_refused(tmp_path, content, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "Ada\nKing\n\nin\nBonn\n"),
        ("a.txt", "Ada King\nin Bonn\n"),
        ("a.csv", "id,text\n1,Ada King\n2,in Bonn\n"),
    ],
)
def test_files_without_tags_are_read_for_prediction(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    _, rows = read_unlabelled(tmp_path / name, Schema("tokens", ("words",), "tags"), ColumnSettings())
    assert [record.texts for _, record in rows] == [("Ada", "King"), ("in", "Bonn")]


@pytest.mark.parametrize("seed", range(10))
def test_every_word_is_read_once_at_its_first_token(seed):
    rng, tokenizer = random.Random(seed), tiny.tokenizer()
    words = tuple(rng.choices([*tiny.WORDS, "zebra", "a-b", "\u200b", "", "x" * 30], k=rng.randint(1, 60)))
    length = rng.randint(3, 20)
    (example,) = encode([Record(words, tuple(range(len(words))))], Schema("tokens", max_length=length), tokenizer)
    firsts = [(tokenizer.tokenize(word) or ["[UNK]"])[0] for word in words]
    assert [tokenizer.convert_ids_to_tokens(int(t.ids[at])) for t in example.sequences for at in t.read] == firsts
    assert example.target.tolist() == list(range(len(words)))
    assert all(len(t.ids) <= length and (t.ids[0], t.ids[-1]) == (0, 2) for t in example.sequences)


@pytest.mark.parametrize(("kind", "space"), [("byte-level", " "), ("unsplit", ""), ("unigram", ""), ("wordpiece", "")])
def test_words_get_the_tokens_that_they_have_in_running_text(kind, space):
    tokenizer, words = tiny_text.tokenizer(kind), ("the", "zebra", "was", "naïve")
    (example,) = encode([Record(words)], Schema("tokens", max_length=50), tokenizer)
    assert example.sequences[0].ids.tolist() == tokenizer(space + " ".join(words))["input_ids"]


def byte_level(kind):
    tokenizer = tiny_text.tokenizer("byte-level")
    if kind == "split-first":  # As Llama 3's.
        pieces = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+|\s+"), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, to_bytes])
    if not kind.endswith("Tokenizer"):
        return tokenizer
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    return getattr(transformers, kind)(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("RobertaTokenizer", "roberta"),
        ("GPT2Tokenizer", "gpt2"),
        ("Qwen2Tokenizer", "qwen2"),
        ("plain", "modernbert"),
        ("split-first", "llama"),
    ],
)
def test_a_saved_byte_level_tokenizer_gives_our_tokens(tmp_path, kind, model, capsys):
    words, schema = ("the", "red-green", "parcel", ",", "naïve"), Schema("tokens", max_length=50)

    def ours(tokenizer):
        return encode([Record(words)], schema, tokenizer)[0].sequences[0].ids.tolist()

    task = task_for(schema, byte_level(kind))
    trained_on = ours(task.tokenizer)
    show(task.head.set_up(None))
    task.tokenizer.save_pretrained(tmp_path)
    tiny.config(model).save_pretrained(tmp_path)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours(stock) == trained_on
    if "put a space before" in capsys.readouterr().err:
        assert kind == "Qwen2Tokenizer"
        words = (" " + " ".join(words),)
    assert stock(list(words), is_split_into_words=True)["input_ids"] == trained_on
    assert stock(" ".join(words))["input_ids"] == trained_on


def test_words_of_raw_text():
    text = "Ada's  e-mail (@ada_k): नमस्ते 東京 Zu\u0308rich, 3.5 👩‍🔬 https://example.com/a"
    assert [text[start:end] for start, end in find_words(text)] == (
        "Ada 's e-mail ( @ada_k ) : नमस्ते 東 京 Zu\u0308rich , 3.5 👩‍🔬 https://example.com/a".split()  # noqa: SIM905
    )


@pytest.mark.skipif("TRUESTEP_DATA" not in os.environ, reason="needs the public data sets")
@pytest.mark.parametrize(("name", "sentences"), [("train", 3394), ("dev", 1009), ("test", 1287)])
def test_wnut17(name, sentences):
    path = Path(os.environ["TRUESTEP_DATA"], "wnut17", f"{name}.conll")
    records = read_first(path, ColumnSettings()).records
    assert len(records) == sentences
    assert sum(len(record.texts) for record in records) == sum(
        bool(line.strip()) for line in path.read_text().split("\n")
    )


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_spreadsheets_export_is_read_like_the_file(tmp_path, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("word", "tag"), *SENTENCES[0], ("", ""), *SENTENCES[1]])
    assert read(tmp_path, text.getvalue(), "train.csv") == SENTENCES


def test_words_without_sentences_do_not_pass_for_classification(tmp_path):
    with pytest.raises(InputError, match="an empty line after each sentence"):
        read(tmp_path, "sentence,word,tag\n1,Ada,B-PER\n1,left,O\n2,Bonn,B-LOC\n", "train.csv")


@pytest.mark.parametrize(("name", "separator"), [("train.csv", ","), ("train.tsv", "\t")])
@pytest.mark.parametrize("task", [None, "tokens"])
def test_a_table_of_equally_long_sentences_is_not_conll(tmp_path, name, separator, task):
    content = f"text{separator}tags\n" + f"Ada King{separator}B-PER I-PER\n\n" * 9
    assert read(tmp_path, content, name, task=task) == [[("Ada", "B-PER"), ("King", "I-PER")]] * 9
