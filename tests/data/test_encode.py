"""Examples hold the tokens that the stock tokenizer gives for each row alone."""

import random

import numpy as np
import pytest
import tiny
from stages import encode

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens
from truestep.data.tokens.store import ExampleStore


def text(draw):
    return " ".join(draw.choices(tiny.WORDS, k=draw.randint(1, 14)))


def assert_stock(sequence, tokenizer, texts):
    stock = tokenizer(*texts, truncation=True, max_length=12)
    assert sequence.ids.tolist() == stock["input_ids"]
    assert (None if sequence.types is None else sequence.types.tolist()) == stock.get("token_type_ids")


@pytest.mark.sample("1-bert", "2-bert", "2-gpt2")
@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2"])
@pytest.mark.parametrize("parts", [1, 2])
def test_texts_and_pairs(kind, parts, capsys):
    draw, tokenizer = random.Random(0), tiny.tokenizer(kind)
    records = [Record(tuple(text(draw) for _ in range(parts)), at % 3) for at in range(600)]
    examples = encode(records, Schema("classification", max_length=12), tokenizer, name="train")
    assert [(example.row, example.target) for example in examples] == [(at, at % 3) for at in range(600)]
    for example, record in zip(examples, records, strict=True):
        assert_stock(*example.sequences, tokenizer, record.texts)
    too_long = sum(len(tokenizer(*record.texts)["input_ids"]) > 12 for record in records)
    assert f"train: {too_long} of 600 rows truncated to 12 tokens" in capsys.readouterr().err


def test_each_choice_is_paired_with_the_question():
    draw, tokenizer = random.Random(0), tiny.tokenizer()
    records = [Record((text(draw), "when"), 1, tuple(text(draw) for _ in range(2 + at % 4))) for at in range(200)]
    examples = encode(records, Schema("multiple-choice", max_length=12), tokenizer)
    for example, record in zip(examples, records, strict=True):
        for sequence, choice in zip(example.sequences, record.choices, strict=True):
            assert_stock(sequence, tokenizer, (" ".join(record.texts), choice))


def test_a_text_without_tokens_gets_one():
    tokenizer = tiny.tokenizer("gpt2")
    examples = encode([Record(("",)), Record(("\u200b",))], Schema("classification", max_length=8), tokenizer)
    assert [example.sequences[0].ids.tolist() for example in examples] == [[tokenizer.eos_token_id]] * 2


@pytest.mark.parametrize("preset", [False, True])
def test_the_tokenizer_is_left_as_it_was(preset):
    tokenizer = tiny.tokenizer()
    if preset:
        tokenizer.backend_tokenizer.enable_truncation(5)
        tokenizer.backend_tokenizer.enable_padding(length=30)
    before = tokenizer.backend_tokenizer.to_str()
    examples = encode([Record(("cat " * 7,))], Schema("classification", max_length=12), tokenizer)
    assert examples[0].tokens == 9
    assert tokenizer.backend_tokenizer.to_str() == before


def test_a_length_with_no_room_for_text_is_refused():
    with pytest.raises(InputError, match="needs 5 or more"):
        encode([Record(("a", "b"))], Schema("classification", max_length=4), tiny.tokenizer())


def test_the_store_gives_back_what_it_was_given():
    ids, nothing = np.array([5, 200_000, 7]), np.array([], dtype=int)
    given = [
        Example(0, (Tokens(ids),), None),
        Example(1, (Tokens(ids, np.array([0, 1, 1])), Tokens(ids[:1])), 1),
        Example(2, (Tokens(ids),), 0.1),
        Example(3, (Tokens(ids),), (2, 4)),
        Example(4, (Tokens(ids),), ()),
        Example(5, (Tokens(ids, None, np.array([0, 2])),), np.array([200_000, 3])),
        Example(6, (Tokens(ids, None, nothing),), nothing),
    ]
    store = ExampleStore(iter(given))
    np.testing.assert_equal(list(store), given)
    assert [type(example.target) for example in store] == [type(example.target) for example in given]
    assert store.lengths.tolist() == [example.tokens for example in given]
    with pytest.raises(IndexError):
        store[7]


def test_the_fingerprint_sees_tokens_boundaries_and_targets():
    def fingerprint(*rows):
        return ExampleStore(Example(0, (Tokens(np.array(ids)),), target) for ids, target in rows).fingerprint

    sets = [(([1, 2], 0), ([3], 0)), (([1], 0), ([2, 3], 0)), (([1, 2], 0), ([4], 0)), (([1, 2], 0), ([3], 1))]
    assert len({fingerprint(*rows) for rows in sets + sets}) == 4
