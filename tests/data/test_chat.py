import json

import pytest
import tiny_text
from stages import encode, read_first, read_like
from tiny_text import CHATML, INST, REWRITING

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.readers.conversation import Conversation
from truestep.readers.settings import ColumnSettings

ROLES = ("system", "user", "assistant", "user", "assistant")
# The first answer also occurs in what the others say, so a search for it would go wrong.
TALK = Record(("say yes", "yes or no", " yes\n", "assistant yes", "a film</think>no"), ROLES)


def encoded(record, tokenizer, length=500):
    return encode([record], Schema("chat", max_length=length), tokenizer)[0]


def texts_and_roles(records):
    return [Record(record.texts, record.target) for record in records]


def marked(template, record=TALK, kind="byte-level", length=500):
    """Each sequence as text, with its targets in braces."""
    tokenizer = tiny_text.tokenizer(kind, template)
    example = encoded(record, tokenizer, length)
    assert example.target.tolist() == [tokens.ids[at + 1] for tokens in example.sequences for at in tokens.read]
    texts = []
    for tokens in example.sequences:
        pieces = enumerate(tokenizer.convert_ids_to_tokens(tokens.ids.tolist()))
        text = "".join(f"{{{piece}}}" if at - 1 in tokens.read else piece for at, piece in pieces).replace("}{", "")
        texts.append(text.translate(str.maketrans("Ġ▁Ċ", "  \n")))
    return texts


def test_chatml():
    assert marked(CHATML, Record(TALK.texts[1:], ROLES[1:])) == [
        "<|im_start|>system\nbe good<|im_end|>\n<|im_start|>user\nyes or no<|im_end|>\n"
        "<|im_start|>assistant\n{ yes\n<|im_end|>}\n<|im_start|>user\nassistant yes<|im_end|>\n"
        "<|im_start|>assistant\n{a film</think>no<|im_end|>}"
    ]


@pytest.mark.parametrize(("kind", "gap"), [("byte-level", ""), ("unsplit", " ")])
def test_a_template_that_trims_and_has_no_generation_prompt(kind, gap):
    assert marked(INST, kind=kind) == [
        f"<s>{gap}[INST] <<SYS>>say yes<</SYS>> yes or no [/INST]{{ yes </s>}}"
        f"<s>{gap}[INST] assistant yes [/INST]{{ a film</think>no </s>}}"
    ]


def test_where_earlier_turns_are_rewritten_each_answer_keeps_its_own_context():
    record = Record(("a", "red</think>b", "c", "blue</think>d"), ROLES[1:])
    opening = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert marked(REWRITING, record) == [
        opening + "{red</think>b<|im_end|>}",
        opening + "b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n{blue</think>d<|im_end|>}",
    ]


@pytest.mark.parametrize(
    ("turn", "last", "expected", "end"),
    [
        ("<|im_end|>", "{{ eos_token }}", ["user:\na<|im_end|>assistant:\n{b<|im_end|>}"], "<|im_end|>"),
        ("\nEND\n", "", ["user:\na\nEND\nassistant:\n{b\nEND}"], "END"),
        ("\n", "", ["user:\na\nassistant:\n{b</s>}"], "</s>"),
    ],
)
def test_the_end_of_a_turn(turn, last, expected, end):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}" + turn + "{% endfor %}" + last
    assert marked(template, Record(("a", "b"), ROLES[1:3])) == expected
    assert ChatTemplate(tiny_text.tokenizer(template=template)).end_of_turn == end


@pytest.mark.parametrize("template", [CHATML, INST, REWRITING, None])
@pytest.mark.parametrize("kind", ["byte-level", "unsplit"])
def test_generation_starts_where_the_last_answers_targets_do(template, kind):
    chat = ChatTemplate(tiny_text.tokenizer(kind, template))
    prompt = chat.ids(chat.opening(Conversation.of(TALK).before(-1)))
    last = encoded(TALK, chat.tokenizer).sequences[-1]
    assert last.ids[: len(prompt)].tolist() == prompt
    assert last.read[last.read >= len(prompt) - 2].tolist() == list(range(len(prompt) - 1, len(last.ids) - 1))


def test_a_model_without_a_template_is_given_one(capsys):
    assert marked(None, Record(("a", "b", "c", "d"), ROLES[1:])) == [
        "User:\na\n\nAssistant:\n{b</s>}\n\nUser:\nc\n\nAssistant:\n{d</s>}"
    ]
    assert "no chat template" in capsys.readouterr().err
    assert marked(None, kind="unsplit")[0].startswith("<s>")


def test_a_templates_refusal_names_the_row():
    record = Record(("first", "second", "c"), ("user", "user", "assistant"))
    with pytest.raises(InputError, match=r"row 1: .*roles must alternate"):
        encode([record], Schema("chat", max_length=99), tiny_text.tokenizer(template=INST))


def test_rows_that_lose_their_answer_are_reported(capsys):
    records = [Record(texts, ROLES[1:3]) for texts in (("a", "b"), ("a", "red " * 50), ("red " * 50, "b"))]
    examples = encode(records, Schema("chat", max_length=30), tiny_text.tokenizer(), name="rows")
    assert [bool(len(example.target)) for example in examples] == [True, True, False]
    notes = capsys.readouterr().err
    assert "2 of 3 rows truncated" in notes
    assert "1 of them lost the whole answer" in notes
    with pytest.raises(InputError, match="--max-length"):
        encode(records[2:], Schema("chat", max_length=30), tiny_text.tokenizer(), name="rows")


def turns(role, content, names):
    return [{role: name, content: text} for name, text in zip(names, ("s", "q\n\nc", "a"), strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "messages": turns("role", "content", ROLES[:3])},
        {"prompt": "q", "messages": turns("role", "content", ROLES[:3])},
        {"messages": json.dumps(turns("role", "content", ["System", "User", "Assistant"]))},
        {
            "messages": [
                {"role": m["role"], "content": [{"type": "text", "text": m["content"]}]}
                for m in turns("role", "content", ROLES[:3])
            ]
        },
        {"conversations": turns("from", "value", ["system", "human", "gpt"])},
        {"system": "s", "conversations": turns("from", "value", ["system", "human", "gpt"])[1:]},
        {"system": "s", "instruction": "q", "input": "c", "output": "a"},
        {"system_prompt": "s", "instruction": "q", "context": "c", "response": "a", "category": "x"},
        {"System": "s", "Prompt": "q\n\nc", "Response": "a"},
        {"prompt": turns("role", "content", ROLES[:3])[:2], "completion": [{"role": "assistant", "content": "a"}]},
    ],
)
def test_each_layout_is_recognised_without_flags(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    reading = read_first(tmp_path / "rows.jsonl", ColumnSettings())
    assert reading.schema.task == "chat"
    assert texts_and_roles(reading.records) == [Record(("s", "q\n\nc", "a"), ROLES[:3])] * 3
    trained_on_another = Schema("chat", ("ask", "more"), "reply")
    assert read_like(tmp_path / "rows.jsonl", trained_on_another, ColumnSettings()).records == reading.records


@pytest.mark.parametrize(
    ("row", "task"),
    [
        (lambda n: {"question": f"what is {n}", "answer": f"it is {n} of them"}, "chat"),
        (lambda n: {"question": f"is it {n}", "answer": ["yes", "no"][n % 2]}, "classification"),
        (lambda n: {"prompt": f"what is {n}", "response": f"it is {n}", "label": n % 2}, "classification"),
    ],
)
def test_answers_that_are_classes_are_not_chat(row, task):
    text = ("prompt", "response") if "prompt" in row(0) else ()
    assert read_first([row(n) for n in range(30)], ColumnSettings(text=text)).schema.task == task


def test_the_columns_that_join_the_prompt_are_named(capsys):
    row = {"System": "s", "history": [["q", "r"]], "user": "a", "assistant": "b"}
    assert texts_and_roles(read_first([row], ColumnSettings()).records) == [Record(("s", "q", "r", "a", "b"), ROLES)]
    notes = capsys.readouterr().err
    assert '"System" is read as the system message' in notes
    assert '"history" is read as the earlier turns' in notes


def test_rows_without_a_prompt_or_an_answer_are_accounted_for():
    rows = [{"q": "a", "r": "b"}, {"q": "a", "r": " "}, {"q": "", "r": "b"}]
    reading = read_first(rows, ColumnSettings(task="chat", text="q", label="r"))
    assert texts_and_roles(reading.records) == [Record(("a", "b"), ROLES[1:3])]
    assert reading.left_out == {"with no label": ["row 2"], "with no text": ["row 3"]}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "asistant", "content": "b"}, 'the role "asistant"'),
        ({"role": "assistant"}, "must have"),
        ("b", "must have"),
        ({"role": "assistant", "content": "b", "weight": 0.5}, '"weight" is "0.5"'),
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, 'must have a "name"'),
        ({"from": "function_call", "value": "{name"}, "must be valid JSON"),
        ({"role": "assistant", "content": [{"type": "image", "text": ""}]}, "Only the user's turns"),
        ({"role": "assistant", "content": "b", "images": ["1.jpg"]}, '"images"'),
        ({"role": "assistant", "content": [{"type": "audio"}]}, "holds something other than text"),
    ],
)
def test_a_bad_message_is_refused_with_its_place(message, cause):
    with pytest.raises(InputError, match=f"row 1: message 2.*{cause}"):
        read_first([{"messages": [{"role": "user", "content": "a"}, message]}], ColumnSettings())


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a b", "chosen": "c d", "rejected": "e f"},
        {"chosen": turns("role", "content", ROLES[:3]), "rejected": turns("role", "content", ROLES[:3])},
        {
            "conversations": [{"from": "human", "value": "a"}],
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "c"},
        },
    ],
)
def test_preference_pairs_are_refused_as_chats_with_a_fix_that_works(row):
    with pytest.raises(InputError, match=r"preference pairs.*--label (\S+)\.$") as refusal:
        read_first([row], ColumnSettings(task="chat"))
    label = str(refusal.value).split()[-1][:-1]
    assert read_first([row], ColumnSettings(task="chat", label=label)).records[0].target[-2:] == ROLES[1:3]


def test_a_verdict_beside_a_completion_leaves_out_the_false_ones():
    rows = [{"prompt": "a", "completion": text, "label": text == "b"} for text in "bc"]
    assert read_first(rows, ColumnSettings()).left_out == {"marked as false": ["row 2"]}


@pytest.mark.parametrize(("template", "sequences"), [(CHATML, 1), (REWRITING, 1000)])
def test_turns_beyond_the_length_are_not_rendered(template, sequences, monkeypatch):
    tokenizer, calls = tiny_text.tokenizer(template=template), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k))

    def cost(exchanges):
        calls.clear()
        example = encoded(Record(("a cat", "red</think>dog") * exchanges, ROLES[1:3] * exchanges), tokenizer, 64)
        return len(calls), example.target.tolist(), len(example.sequences)

    short, long = cost(100), cost(1000)
    assert (short[:2], long[2]) == (long[:2], sequences)


def test_a_control_token_in_a_text_is_counted(capsys):
    marked(CHATML, Record(("a </s> b", "c"), ROLES[1:3]))
    assert 'in 1 row (row 1), a text holds "</s>"' in capsys.readouterr().err


def test_reasoning_is_learnt_where_the_prompt_would_skip_it():
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>{% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}assistant:<think></think>{% endif %}"
    )
    row = {"prompt": "a", "response": "c", "thinking": "b"}
    assert marked(template, read_first([row], ColumnSettings()).records[0]) == [
        "user:a</s>assistant:<think>{b</think>c</s>}"
    ]
