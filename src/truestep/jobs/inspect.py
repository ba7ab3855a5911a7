"""`truestep inspect`: how a file is read."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record
from truestep.core.messages import plural, show
from truestep.core.pictures import named, views_of
from truestep.core.settings import Source
from truestep.data.tokens.picture_processor import MAX_IMAGE_SIZE
from truestep.readers.formats.cells import listing, quote
from truestep.readers.passages import read_passages
from truestep.readers.reader import Reader
from truestep.readers.reading import Reading, read_first
from truestep.readers.settings import ColumnSettings
from truestep.tasks.parts.encoder import refuse_idle
from truestep.tasks.table import TASKS, readers, task_for, trained_for

SHOWN_ROWS = 3
SHOWN_CLASSES = 30
_RUN = re.compile(r"(<[^<>]+>)\1{3,}")  # Of a picture's tokens.


def inspect(
    file: Source,
    columns: ColumnSettings,
    *,
    as_json: bool,
    model: str | None = None,
    chat_template: str | None = None,
    max_image_size: int | None = None,
) -> None:
    """Print the columns, task, class counts and first rows; with a `model`, also its view of them as tokens."""
    if chat_template and not model:
        raise InputError("--chat-template has no effect without --model, whose tokens it would arrange.")
    pretrained = _open(model, chat_template) if model else None
    if max_image_size is not None:
        if not pretrained or pretrained.sees_only_pictures or max_image_size < 16:
            raise InputError("--max-image-size must be 16 or more, and needs a chat model as --model.")
        pretrained.tokenizer.init_kwargs[MAX_IMAGE_SIZE] = max_image_size
    reading = read_first(file, readers(), columns, trained_for(pretrained) if pretrained else None)
    show(reading.notes)
    if columns.corpus is not None:
        read_passages(columns.corpus, columns.encoding)
    schema, records, task = reading.schema, reading.records, task_for(reading.schema)
    # The last task takes any table, so without labels it says nothing.
    is_guess = not schema.label and task.name == [*TASKS][-1]
    counts = Counter(index for one in records if one.target is not None for index in reading.reader.classes(one))
    summary = {
        "rows": len(records),
        "left_out": {reason: len(places) for reason, places in reading.left_out.items()},
        "text": list(schema.text),
        "choices": list(schema.choices),
        "label": schema.label,
        "task": None if is_guess else schema.task,
        "labels": {name: counts[index] for index, name in enumerate(schema.labels)},
        "first": _shown(records[0], reading.reader) if records else None,
    }
    if pictures := [picture for record in records for picture in record.pictures]:
        summary["pictures"] = {"count": len(pictures), "distinct": len(set(pictures))}
    refuse_idle(task.encoder, task.name, {"chat_template": chat_template})
    if pretrained and not pretrained.sees_only_pictures and records and (schema.label or not task.head.vocabulary):
        summary["tokens"] = _tokens(reading, pretrained)
    print(json.dumps(summary) if as_json else "\n".join(_lines(reading, summary)))


def _shown(record: Record, reader: Reader) -> dict[str, Any]:
    label = None if record.target is None else reader.shown_target(record)
    choices = {"choices": list(record.choices)} if record.choices else {}
    texts = [named(text, record.pictures) for text in record.texts]
    return {"text": texts, "label": label, **choices, **reader.shown_details(record)}


def _open(model: str, chat_template: str | None) -> Any:
    from truestep.models.loading import Pretrained  # It takes seconds to import.

    return Pretrained(model, chat_template)


def _tokens(reading: Reading, pretrained: Any) -> dict[str, Any]:
    tokenizer = pretrained.tokenizer
    known = trained_for(pretrained)
    windows = known is not None and known.windows and known.task == reading.schema.task
    encoder = task_for(replace(reading.schema, windows=windows)).encoder
    assert encoder
    encoder = encoder.given(encoder.fitted(pretrained, known.max_length if known else None), tokenizer)
    examples, _, notes = encoder(reading.records, reading.name)
    show(notes)
    first = [tokenizer.convert_ids_to_tokens(sequence.ids.tolist()) for sequence in examples[0].sequences]
    summary = {"mean": round(float(examples.lengths.mean()), 1), "most": int(examples.lengths.max()), "first": first}
    if counts := [view.tokens for example in examples for view in views_of(example)[0]]:
        summary["in_a_picture"] = {"mean": round(sum(counts) / len(counts), 1), "most": max(counts)}
    if any(sequence.read is not None for sequence in examples[0].sequences):
        head = task_for(reading.schema).head
        positions: Any = [
            [] if one.read is None else (one.read + head.causal).tolist() for one in examples[0].sequences
        ]
        summary["trained"] = positions
        summary["marked"] = [
            _marked(sequence.ids.tolist(), trained, tokenizer, joined=head.vocabulary)
            for sequence, trained in zip(examples[0].sequences, positions, strict=True)
        ]
    return summary


def _marked(ids: list[int], trained: list[int], tokenizer: Any, joined: bool) -> str:
    """Write the sequence with «» around the tokens that are trained on: as running text, or token by token."""
    if not joined:
        tokens = enumerate(tokenizer.convert_ids_to_tokens(ids))
        return " ".join(f"«{token}»" if at in trained else token for at, token in tokens)
    runs = groupby(range(len(ids)), key=set(trained).__contains__)
    texts = ((is_trained, tokenizer.decode([ids[at] for at in run])) for is_trained, run in runs)
    return "".join(f"«{text}»" if is_trained else text for is_trained, text in texts)


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}×{len(run[0]) // len(run[1])}"


def _lines(reading: Reading, summary: dict[str, Any]) -> list[str]:
    lines = [reading.account()]
    for role in ("text", "choices", "label", "task"):
        if summary[role] or role != "choices":
            value = summary[role] or "none"
            lines.append(f"{role:<8} {listing([value] if isinstance(value, str) else value)}")
    if pictures := summary.get("pictures"):
        each = summary.get("tokens", {}).get("in_a_picture")
        of_each = f", with {each['mean']} tokens on average and {each['most']:,} at most" if each else ""
        lines.append(f"pictures {pictures['count']:,}, of which {pictures['distinct']:,} differ{of_each}")
    if counts := Counter(summary["labels"]):
        lines += ["", plural(len(counts), "class", "classes") + ":"]
        lines += [f"{count:>9,}  {listing([name])}" for name, count in counts.most_common(SHOWN_CLASSES)]
        if len(counts) > SHOWN_CLASSES:
            rest = len(counts) - SHOWN_CLASSES
            lines.append(f"{'':>9}  and {rest:,} more, the smallest with {plural(min(counts.values()), 'row')}")
    lines += ["", "First rows:"] if reading.records else []
    for record in reading.records[:SHOWN_ROWS]:
        label = _shown(record, reading.reader)["label"]
        target = "" if label is None else f" -> {listing(map(str, label if isinstance(label, list) else [label]))}"
        lines.append("  " + " ".join(quote(named(text, record.pictures), 100) for text in record.texts) + target)
        lines += [
            f"    {name}: {listing(map(str, items))}" for name, items in reading.reader.shown_details(record).items()
        ]
        lines += [f"    {index}: {quote(choice, 100)}" for index, choice in enumerate(record.choices)]
    if tokens := summary.get("tokens"):
        lines += ["", f"Tokens in a row: {tokens['mean']} on average, {tokens['most']:,} at most. The first row's:"]
        lines += [
            "  " + quote(_RUN.sub(_counted, text), 5000)[1:-1]
            for text in tokens.get("marked") or map(" ".join, tokens["first"])
        ]
        lines += ["The loss counts the tokens in «» alone."] if "marked" in tokens else []
    return lines
