"""From records of text to examples of tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from truestep.core.examples import Example, Record, Schema
from truestep.core.messages import plural, say
from truestep.data.store import ExampleStore
from truestep.data.tasks import TASKS


def encode(records: Sequence[Record], schema: Schema, tokenizer: Any, *, name: str | None = None) -> ExampleStore:
    """Tokenise `records`, cut at `schema.max_length`. Given their `name`, say how many were cut."""
    truncated = 0

    def examples() -> Iterator[Example]:
        nonlocal truncated
        for example, cut in TASKS[schema.task].examples(records, schema, tokenizer):
            truncated += cut
            yield example

    store = ExampleStore(examples())
    if name and truncated:
        say(f"{name}: {truncated:,} of {plural(len(store), 'row')} truncated to {schema.max_length} tokens.")
    return store
