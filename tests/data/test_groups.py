"""Related rows stay on one side of a hold-out, and in one fold."""

import itertools
import random
import string
from collections import Counter

import plain
import pytest
from stages import load_splits

from truestep.core.errors import InputError
from truestep.data import near_copies as module
from truestep.data.near_copies import near_copies
from truestep.jobs.settings import FinetuneSettings


def prose(rng, words=9):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(words))


def tickets(column="ticket_id", name="T{}".format, count=45, messages=4):
    rng = random.Random(0)
    rows = [
        {column: name(at), "text": prose(rng), "label": "abc"[at % 3]} for at in range(count) for _ in range(messages)
    ]
    return rng.sample(rows, len(rows))


def splits(rows, **settings):
    return load_splits(FinetuneSettings(model="any", train=rows, **settings), seed=0)


def on_both_sides(rows, key, **settings):
    held = {record.texts[0] for record in splits(rows, **settings).evals["holdout"]}
    assert held
    return set.intersection(*({key(row) for row in rows if (row["text"] in held) == side} for side in (True, False)))


@pytest.mark.parametrize(
    ("column", "name"),
    [
        ("ticket_id", str),
        ("conversationId", str),
        ("Ticket #", str),
        ("Doc", "{}.pdf".format),
        ("Vorgang", "V-{:04}".format),
    ],
)
def test_rows_that_share_an_identifier_stay_together(column, name, capsys):
    rows = tickets(column, name)
    assert not on_both_sides(rows, lambda row: row[column])
    assert f'share a "{column}" stay together: 180 rows in 45 groups' in capsys.readouterr().err
    assert on_both_sides(rows, lambda row: row[column], group="none")
    folds = splits(rows, folds=3).folds
    assert len({(row[column], fold) for row, fold in zip(rows, folds, strict=True)}) == 45


def test_group_names_any_column_and_is_refused_where_it_cannot_act():
    rows = tickets("shelf", str)
    assert on_both_sides(rows, lambda row: row["shelf"])
    assert not on_both_sides(rows, lambda row: row["shelf"], group="Shelf")
    for settings, reason in [
        ({"group": "self"}, "shelf"),
        ({"group": "label"}, "is the label"),
        ({"group": "shelf", "holdout": 0}, "no effect"),
    ]:
        with pytest.raises(InputError, match=reason):
            splits(rows, **settings)


def test_no_class_is_left_without_rows_to_train_on_or_to_score():
    def classes(rows, **settings):
        found = splits(rows, **settings)
        return [len({record.target for record in side}) for side in (found.train, found.evals["holdout"])]

    rng = random.Random(0)
    by_class = [{"queue_id": at % 6, "text": prose(rng), "label": "abcdef"[at % 6]} for at in range(120)]
    assert classes(by_class) == [6, 6]
    with pytest.raises(InputError, match="would leave classes no rows"):
        splits(by_class, group="queue_id")
    assert classes(tickets(count=9, messages=12)) == [3, 3]
    one_ticket = [{"ticket_id": "T999", "text": prose(rng), "label": "d"} for _ in range(12)]
    assert classes(tickets() + one_ticket) == [4, 4]
    assert on_both_sides(tickets() + one_ticket, lambda row: row["ticket_id"]) == {"T999"}


def test_placeholders_and_each_file_s_own_row_numbers_link_nothing(tmp_path, capsys):
    rng = random.Random(0)
    rows = [
        {"id": at % 30, "user_id": ["", "n/a", "0", "0"][at % 4], "text": prose(rng), "label": at % 2}
        for at in range(60)
    ]
    splits([plain.write_csv(tmp_path / f"{at}.csv", rows[at : at + 30]) for at in (0, 30)])
    assert "together" not in capsys.readouterr().err


@pytest.mark.parametrize("signature", ["", prose(random.Random(1), 80)], ids=["plain", "signed"])
def test_near_copies_stay_together_and_a_shared_template_joins_nothing(signature):
    rng, rows = random.Random(0), []
    for at in range(60):
        text = prose(rng, 12)
        forms = [text, f"Re: {text}", f"{text.upper()}!! Thanks", f"Hi team, {text[:20]}x{text[21:]}"]
        rows += [{"text": f"{form} {signature}".strip(), "label": "ab"[at % 2]} for form in forms]
    source = {row["text"]: at // 4 for at, row in enumerate(rows)}
    assert not on_both_sides(rows, lambda row: source[row["text"]])
    assert len(splits(rows).evals["holdout"]) == 24


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_what_comparing_all_pairs_finds(seed):
    rng = random.Random(seed)
    bases = [prose(rng, rng.randint(3, 25)).split() for _ in range(50)]
    texts = [" ".join(word for word in base if rng.random() > 0.1) or "a" for base in bases for _ in range(3)]
    grams = [{f" {text} "[at : at + 4] for at in range(len(text) - 1)} for text in texts]
    clusters, close = near_copies(texts, largest=10), 0
    for one, other in itertools.combinations(range(len(texts)), 2):
        if len(grams[one] & grams[other]) >= 0.7 * len(grams[one] | grams[other]):
            close += 1
            assert clusters[one] == clusters[other]
        elif one // 3 != other // 3:
            assert clusters[one] != clusters[other]
    assert close > 30


def test_the_comparisons_grow_with_the_texts_and_not_with_their_square(monkeypatch):
    rng, calls, compare = random.Random(0), Counter(), module._are_alike
    shared = prose(rng, 12)
    for count in (500, 2000):
        monkeypatch.setattr(module, "_are_alike", lambda *texts, count=count: calls.update([count]) or compare(*texts))
        near_copies([f"{shared} {prose(rng, 6)}" for _ in range(count)], largest=count)
    assert 0 < calls[2000] < 6 * calls[500]
