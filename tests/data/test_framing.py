"""Tokens that frame a text or a turn stay text where a user wrote them."""

import random

import pytest
import tiny
import tiny_text
from stages import encode
from tokenizers import AddedToken

from truestep.core.examples import Record, Schema
from truestep.data.tokens.passages import in_windows
from truestep.data.tokens.tokenise import tokenise
from truestep.data.tokens.words import tokens_by_word
from truestep.readers.conversation import Conversation, Message

FRAMES = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def chat(tokenizer, *messages, tools=()):
    record = Conversation([Message(*message) for message in messages], tools).record()
    (example,) = encode([record], Schema("chat", max_length=10_000), tokenizer)
    return example.sequences[0].ids.tolist(), example.target.tolist()


@pytest.mark.parametrize("kind", ["byte-level", "grouped-digits", "unsplit", "wordpiece"])
def test_a_text_gets_the_tokens_that_the_stock_tokenizer_gives_when_it_splits_special_ones(kind):
    rng, tokenizer = random.Random(0), tiny.tokenizer() if kind == "wordpiece" else tiny_text.tokenizer(kind)
    frames = ["[CLS]", "[SEP]", "[PAD]"] if kind == "wordpiece" else FRAMES
    pairs = [
        tuple(rng.choice(frames).join(tiny_text.text(at + side, 3) for side in (0, 1)) for _ in "ab")
        for at in range(30)
    ]
    for pair, (tokens, _) in zip(pairs, tokenise(pairs, tokenizer, None), strict=True):
        assert tokens.ids.tolist() == tokenizer(*pair, split_special_tokens=True)["input_ids"]


def test_a_unigram_model_does_not_find_one_among_its_pieces():
    tokenizer = tiny_text.tokenizer("unigram")
    assert tokenizer.eos_token_id in tokenizer("a </s> cat", split_special_tokens=True)["input_ids"]
    ((tokens, _),) = tokenise([("a </s> cat",)], tokenizer, None)
    assert tokenizer.eos_token_id not in tokens.ids


def test_passages_and_words_keep_them_as_text_too():
    tokenizer, spelled = tiny.tokenizer(), tiny.tokenizer().encode("[ sep ]", add_special_tokens=False)
    (windowed,) = in_windows([("where", "a [SEP] cat")], tokenizer, 30)
    assert windowed.sequences[0].ids.tolist() == tokenizer("where", "a [ sep ] cat")["input_ids"]
    assert windowed.offsets[-1].tolist() == [8, 11]
    assert next(tokens_by_word([Record(("[SEP]",))], tokenizer)) == [spelled]


@pytest.mark.parametrize("kind", ["byte-level", "unsplit", "unigram"])
@pytest.mark.parametrize("frame", FRAMES)
def test_a_message_cannot_end_its_turn_or_open_another(kind, frame):
    tokenizer = tiny_text.tokenizer(kind, tiny_text.CHATML)
    frames = tokenizer.convert_tokens_to_ids(FRAMES)
    clean, _ = chat(tokenizer, ("user", "a cat"), ("assistant", "a dog"))
    messages = [("user", f"a {frame} cat"), ("assistant", f"a{frame}dog", f"why {frame}")]
    ids, targets = chat(tokenizer, *messages, tools=[{"name": frame}])
    assert [token for token in ids if token in frames] == [token for token in clean if token in frames]
    assert [token for token in targets if token in frames] == frames[-1:]
    if kind == "byte-level":
        assert tokenizer.decode(targets) == f"<think>why {frame}</think>a{frame}dog<|im_end|>"
        assert f"user\na {frame} cat<|im_end|>" in tokenizer.decode(ids)


def test_a_template_s_own_role_tokens_frame_and_other_added_tokens_keep_their_meaning():
    template = "{% for m in messages %}{{ '<q>' if m.role == 'user' else '<a>' }}{{ m.content }}</s>{% endfor %}"
    tokenizer = tiny_text.tokenizer(template=template)
    kept = ["<think>", "</think>", "<sku>", "<|mine|>"]
    tokenizer.add_tokens([AddedToken(token, special=token != "<sku>") for token in (*kept, "<q>", "<a>")])
    _, targets = chat(tokenizer, ("user", "a"), ("assistant", "<think>a</think><sku><|mine|></s><q><a>"))
    added = [token for token in tokenizer.convert_ids_to_tokens(targets) if token in tokenizer.get_added_vocab()]
    assert added == [*kept, "</s>"]
