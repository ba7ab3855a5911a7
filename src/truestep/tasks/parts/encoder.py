"""The part of a task that turns records of text into examples of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from truestep.core.errors import InputError, located
from truestep.core.examples import Example, Part, Record, Schema
from truestep.core.messages import Note, plural, with_progress
from truestep.core.pictures import PICTURES, View
from truestep.data.tokens.framing import framing_of, stays_text
from truestep.data.tokens.store import ExampleStore
from truestep.data.tokens.tokenise import tokenise, tokenise_in_windows
from truestep.tasks.hints import Pretrained

Encodings = Iterator[tuple[Example, bool]]  # Each record's example, and whether it lost tokens to the length.
_MANY_TOKENS = 16_384  # For one micro-batch of a base-sized model, about 12 GB in training.
_REFUSALS = {
    "windows": "--windows needs labels or a value for each text, and this task is {}. Leave it out.",
    "max_target_length": "--max-target-length is for an encoder-decoder, and this task is {}. Leave it out.",
    "chat_template": "--chat-template has no effect, since this task is {}. Leave it out.",
}


class Encoded(NamedTuple):
    examples: ExampleStore
    truncated: int  # The rows that lost tokens to the length.
    notes: list[Note]


class Encoder(Part):
    takes: ClassVar[tuple[str, ...]] = ()  # Which of the settings in `_REFUSALS` it honours.

    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        """Add to the schema what follows from the model and its training rows. `max_length` is the one asked for."""
        return replace(self.schema, max_length=pretrained.max_length(max_length))

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        """Yield the examples in order, and add to `notes` what the user should know of them."""
        raise NotImplementedError

    def views(self, example: Example, record: Record) -> list[tuple[View, ...]]:
        """Find the record's pictures that each of its example's sequences holds."""
        raise InputError(f"the {self.schema.task} task takes no pictures.")

    def describe_cuts(self, examples: ExampleStore, truncated: int, name: str | None) -> Iterator[Note]:
        """Say what the length has cost a set. One that is only to be predicted has no name."""
        if name and truncated:
            rows, length = plural(len(examples), "row"), self.schema.max_length
            cure = " A model trained with --windows reads all of a text." if "windows" in self.takes else ""
            yield Note(f"{name}: {truncated:,} of {rows} truncated to {length} tokens.{cure}")

    def __call__(self, records: Sequence[Record], name: str | None = None, folder: Path | None = None) -> Encoded:
        """Tokenise a set of records, in memory or into files in a `folder`."""
        notes, cut, framed = list[Note](), bytearray(), list[str]()

        pattern = cache(lambda: framing_of(self.tokenizer).pattern)  # A model of pictures has no tokenizer.

        def examples() -> Iterator[Example]:
            for example, is_cut in with_progress(self.encode(records, notes), "Tokenising", len(records)):
                cut.append(is_cut)
                if (record := records[example.row]).pictures:
                    with located(name, record.place):
                        example = example._replace(extras={**example.extras, PICTURES: self.views(example, record)})
                elif found := pattern().search(_all_text(record)):
                    framed.append(found[0])
                yield example

        store = ExampleStore(examples(), folder)
        # An encoder that renders conversations has looked itself.
        if framed and not any(note.rewrites for note in notes):
            finding = f"in {plural(len(framed), 'row')}, {stays_text(framed[0])}"
            notes.append(Note(f"{name or 'the input'}: {finding}.", rewrites=True))
        return Encoded(store, sum(cut), [*notes, *self.describe_cuts(store, sum(cut), name)])

    def again(self, records: Sequence[Record]) -> ExampleStore:
        """Tokenise some records of a set that has had its notes. There are none if none of them can be scored."""
        examples, _, notes = self(records)
        return ExampleStore(()) if any(note.level == "refusal" for note in notes) else examples


class TextEncoder(Encoder):
    """A text or a pair as one sequence or, under --windows, as one for each window."""

    takes = ("windows",)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        texts, length = (record.texts for record in records), self.schema.max_length
        whole = (((tokens,), cut) for tokens, cut in tokenise(texts, self.tokenizer, length))
        encoded = tokenise_in_windows(texts, self.tokenizer, length) if self.schema.windows else whole
        for row, (record, (sequences, cut)) in enumerate(zip(records, encoded, strict=True)):
            yield Example(row, sequences, record.target), cut

    def describe_cuts(self, examples: ExampleStore, truncated: int, name: str | None) -> Iterator[Note]:
        if not self.schema.windows:
            yield from super().describe_cuts(examples, truncated, name)
            return
        if truncated:
            pairs = plural(truncated, "pair")
            yield Note(f"{name or 'the input'}: in {pairs}, the shorter text was cut to half a window.", "warning")
        if name and (several := [len(example.sequences) for example in examples if len(example.sequences) > 1]):
            rows = plural(len(examples), "row")
            yield Note(f"{name}: {len(several):,} of {rows} read in windows, up to {max(several):,} each.")
        if name and (longest := examples.lengths.max(initial=0)) > _MANY_TOKENS:
            fact = f"{name}: the longest text has {longest:,} tokens, and its windows go through the model together."
            yield Note(f"{fact} If memory runs out, shorten it or train with --gradient-checkpointing.", "warning")


def refuse_idle(encoder: Encoder | None, task: str, given: Mapping[str, Any]) -> None:
    """Refuse a setting among these that the task's encoder cannot honour."""
    for name, refusal in _REFUSALS.items():
        if given.get(name) and not (encoder and name in encoder.takes):
            raise InputError(refusal.format(task))


def _all_text(record: Record) -> str:
    targets = record.target if isinstance(record.target, tuple) else (record.target,)
    return "\n".join([*record.texts, *record.choices, *(one for one in targets if isinstance(one, str))])
