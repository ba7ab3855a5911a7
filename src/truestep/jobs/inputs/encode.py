"""From records of text to examples of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema
from truestep.core.messages import plural, say, warn
from truestep.data.tokens.framing import framing_of, stays_text
from truestep.data.tokens.store import ExampleStore
from truestep.data.tokens.transcripts import WHOLE_ANSWERS
from truestep.tasks.pairs import PairTask
from truestep.tasks.table import task_class, task_for
from truestep.tasks.windows import takes_windows

_MANY_TOKENS = 16_384  # For one micro-batch of a base-sized model, about 12 GB in training.


def encode(records: Sequence[Record], schema: Schema, tokenizer: Any, *, name: str | None = None) -> ExampleStore:
    """Tokenise `records`, cut at `schema.max_length`. Given their `name`, say how many were cut."""
    task, truncated, unanswered = task_for(schema, tokenizer), 0, 0

    def examples() -> Iterator[Example]:
        nonlocal truncated, unanswered
        for example, cut in task.encode(records):
            truncated += cut
            unanswered += cut and isinstance(example.target, np.ndarray) and not len(example.target)
            yield example

    store = ExampleStore(examples())
    store.truncated = truncated
    is_at_limit = bool(schema.options.get(WHOLE_ANSWERS))
    if unanswered == len(store) > 0:
        raise InputError(
            f"no row's answer ends within the model's limit of {schema.max_length} tokens. Choose a longer model."
            if is_at_limit
            else f"no row's answer begins within {schema.max_length} tokens. Raise --max-length."
        )
    if schema.windows:
        _report_windows(store, truncated, name)
    elif name and truncated:
        cure = " A model trained with --windows reads all of a text." if takes_windows(type(task)) else ""
        cure = " That is the model's limit, and an answer that would lose its end is left out." if is_at_limit else cure
        say(f"{name}: {truncated:,} of {plural(len(store), 'row')} truncated to {schema.max_length} tokens.{cure}")
    if name and unanswered:
        warn(f"{name}: {unanswered:,} of them lost the whole answer, so they count for nothing in the loss.")
    if task.has_fixed_texts:  # The others say so themselves, with the lines.
        _report_framing(records, tokenizer, name)
    return store


def with_target_length(schema: Schema, asked: int | None) -> Schema:
    if asked is not None and not task_class(schema.task).head.encoder_decoder:
        raise InputError(
            f"--max-target-length is for an encoder-decoder, and this task is {schema.task}. Leave it out."
        )
    return replace(schema, max_target_length=asked or schema.max_target_length)


def refuse_idle_template(template: str | None, schema: Schema) -> None:
    kind = task_class(schema.task)
    if template is not None and not (kind.head.causal or issubclass(kind, PairTask)):
        raise InputError(f"--chat-template has no effect, since this task is {schema.task}. Leave it out.")


def _report_framing(records: Sequence[Record], tokenizer: Any, name: str | None) -> None:
    search = framing_of(tokenizer).pattern.search
    if found := list(filter(None, (search("\n".join(record.texts + record.choices)) for record in records))):
        say(f"{name or 'the input'}: in {plural(len(found), 'row')}, {stays_text(found[0][0])}.")


def _report_windows(store: ExampleStore, truncated: int, name: str | None) -> None:
    if truncated:  # Also in rows that are only predicted, which have no name.
        warn(f"{name or 'the input'}: in {plural(truncated, 'pair')}, the shorter text was cut to half a window.")
    if name is None:
        return
    if several := [len(example.sequences) for example in store if len(example.sequences) > 1]:
        say(f"{name}: {len(several):,} of {plural(len(store), 'row')} read in windows, up to {max(several):,} each.")
    if (longest := store.lengths.max(initial=0)) > _MANY_TOKENS:
        warn(
            f"{name}: the longest text has {longest:,} tokens, and its windows go through the model together. "
            "If memory runs out, shorten it or train with --gradient-checkpointing."
        )
