"""Direct preference optimisation (Rafailov et al., 2023).

An answer's reward is beta times how much likelier the model makes it than the starting model did, in log-probability.
An example's sequences alternate between the chosen side and the rejected one. Most templates give each side just one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens
from truestep.core.forward import Outputs, Request
from truestep.data.formats.cells import Cells
from truestep.data.layouts import chat_columns
from truestep.data.layouts.columns import Clues, find_texts
from truestep.data.layouts.pairs import Pair, asked_in, find_pair, find_prompt
from truestep.data.tokens.transcripts import WHOLE_ANSWERS
from truestep.tasks.chat import Chat
from truestep.tasks.pairs import PairTask, Rewards
from truestep.tasks.task import Scores, sums_by_sequence

if TYPE_CHECKING:
    from torch import Tensor

BETA = 0.1


class Preference(PairTask, Chat):
    """It reads and scores pairs, and writes as a chat model does."""

    name = "preference"
    request = Request(("log_probabilities",))
    metric_names = ("accuracy", "margin", "chosen_reward", "likelihood_accuracy")
    needs_reference = True
    # A tenth of the usual rates: the loss is content with making both answers unlikely, which a high rate soon does.
    # The reference has no dropout, and with it the model would differ from that before it has learnt anything.
    defaults = {"lr": 5e-6, "dpo_beta": BETA, "dropout": 0.0}  # noqa: RUF012
    default_lora_lr = 2e-5
    against_methods = "it compares each token's whole distribution, and DPO scores whole answers against its reference"

    @property
    def beta(self) -> float:
        return self.schema.options.get("dpo_beta", BETA)

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return cls.continues(clues) or (not clues.asked.choices and chat_columns.has_only_pairs(clues))

    @classmethod
    def columns(cls, clues: Clues) -> Schema:
        if clues.labelled:
            return super().columns(clues)
        pair = find_pair(clues)
        prompt = find_prompt(clues, pair) if pair else chat_columns.find_columns(clues)[0] or find_texts(clues)
        schema = Schema(cls.name, prompt, choices=pair)
        chat_columns.announce_other_columns(clues, schema)
        return schema

    def pair_in(self, cells: Cells) -> Pair:
        pair = super().pair_in(cells)
        return pair.parted() if pair.is_bare and pair.answers[0] != pair.answers[1] else pair

    def inputs(self, cells: Cells) -> Record:
        # Whole conversations may hold earlier turns that the prompt's own column lacks.
        is_answered = bool(self.schema.choices) and all(cells[name] for name in self.schema.choices)
        prompt = self.pair_in(cells).prompt if is_answered or not self.schema.text else asked_in(self.schema, cells)
        return prompt.record() if prompt.messages else Record(())

    def encode(self, records: Sequence[Record]) -> Iterator[tuple[Example, bool]]:
        if self.tokenizer.eos_token is None:
            raise InputError(
                "DPO needs a model that generates text. To have this one score answers, give --task reward."
            )
        sides = super().encode([side for record in records for side in _as_chats(record)])
        for row, ((chosen, is_cut), (rejected, is_other_cut)) in enumerate(zip(sides, sides, strict=True)):
            is_cut |= is_other_cut
            # Either an answer is missing, or they differ only beyond the length.
            is_void = is_cut and (
                WHOLE_ANSWERS in self.schema.options or np.array_equal(chosen.target, rejected.target)
            )
            yield _compared(row, chosen, rejected, is_void), is_cut

    def units(self, examples: Sequence[Example]) -> float:
        return sum(len(example.target) > 0 for example in examples)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        counted = [example for example in examples if len(example.target)]
        places = [(pair, place) for pair, example in enumerate(counted) for place in range(len(example.sequences))]
        reads = [len(tokens.read) for example in counted for tokens in example.sequences]  # type: ignore[arg-type]
        pairs, sides = np.repeat(places, reads, axis=0).T
        references = np.array([_by_side(example.reference) for example in counted])
        return {
            "pairs": np.ascontiguousarray(pairs),
            "signs": np.where(sides % 2, -1, 1).astype(np.float32),
            # These two have a row for each pair, of which there are never more than positions read.
            "reference_margins": (references[:, 0] - references[:, 1]).astype(np.float32),
            "weights": np.ones(len(counted), dtype=np.float32),
        }

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import torch.nn.functional as F

        signed = outputs.log_probabilities * batch["signs"]
        margins = (-batch["reference_margins"]).to(signed.dtype).index_add(0, batch["pairs"], signed)
        return {"loss": -(F.logsigmoid(self.beta * margins) * batch["weights"]).sum()}

    def example_scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        """Here the `logits` are the targets' log-probabilities."""
        own = sums_by_sequence(logits, examples)
        return [np.array([_by_side(sums), _by_side(one.reference)]) for sums, one in zip(own, examples, strict=True)]

    def outcome(self, scores: Scores, target: Any) -> Rewards:
        own, reference = scores
        chosen, rejected = (self.beta * (own - reference)).tolist()
        return Rewards(chosen, rejected, float(own[0] - own[1]))


def _as_chats(record: Record) -> Iterator[Record]:
    """Answers within the prompt are context only: they would add the same to both sides."""
    pair: Pair = record.details
    prompt = [message._replace(excluded=True) for message in pair.prompt.messages]
    for answer in pair.answers:
        yield pair.chosen._replace(messages=[*prompt, *answer]).record()._replace(place=record.place)


def _compared(row: int, chosen: Example, rejected: Example, is_void: bool) -> Example:
    first = chosen.sequences[0]
    empty = Tokens(first.ids[:1], read=np.zeros(0, dtype=int))
    if is_void:
        return Example(row, (empty, empty), chosen.target[:0])
    sequences = tuple(chain.from_iterable(zip_longest(chosen.sequences, rejected.sequences, fillvalue=empty)))
    return Example(row, sequences, np.concatenate([tokens.ids[1:][tokens.read] for tokens in sequences]))


def _by_side(sums: NDArray[np.float64] | None) -> tuple[float, float]:
    assert sums is not None, "a pair is scored against the starting model's log-probabilities"
    return sums[0::2].sum(), sums[1::2].sum()
