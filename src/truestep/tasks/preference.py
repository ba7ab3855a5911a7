"""Direct preference optimisation (Rafailov et al., 2023).

An answer's reward is beta times how much likelier the model makes it than the starting model did, in log-probability.
An example's sequences alternate between the chosen side and the rejected one. Most templates give each side just one.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens
from truestep.core.forward import Outputs, Request
from truestep.core.messages import Note
from truestep.data.tokens.transcripts import WHOLE_ANSWERS
from truestep.readers.layouts.pairs import Pair
from truestep.readers.pairs import PreferenceReader
from truestep.tasks.chat import CHAT_USAGE, PICTURE_USAGE, ChatEncoder, ChatHead, ChatPredictor
from truestep.tasks.hints import Tensor
from truestep.tasks.pairs import PairScorer, Rewards
from truestep.tasks.parts.encoder import Encodings
from truestep.tasks.parts.loss import Loss, Reference, Scores
from truestep.tasks.parts.schedule import WritingSchedule
from truestep.tasks.task import Missing, Task

BETA = 0.1
REFERENCE = "reference"  # The starting model's log-probability of each sequence's targets.


class PreferenceEncoder(ChatEncoder):
    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        if self.tokenizer.eos_token is None:
            raise InputError("DPO needs a model that generates text. To have it score answers, give --task reward.")
        sides = super().encode([side for record in records for side in _as_chats(record)], notes)
        for row, ((chosen, is_cut), (rejected, is_other_cut)) in enumerate(zip(sides, sides, strict=True)):
            is_cut |= is_other_cut
            # Either an answer is missing, or they differ only beyond the length.
            are_alike = np.array_equal(chosen.target, rejected.target)
            is_void = is_cut and (WHOLE_ANSWERS in self.schema.options or are_alike)
            yield _compared(row, chosen, rejected, is_void), is_cut


class PreferenceLoss(Loss):
    request = Request(("log_probabilities",))

    def units(self, examples: Sequence[Example]) -> float:
        return sum(len(example.target) > 0 for example in examples)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        counted = [example for example in examples if len(example.target)]
        places = [(pair, place) for pair, example in enumerate(counted) for place in range(len(example.sequences))]
        reads = [len(tokens.read) for example in counted for tokens in example.sequences]  # type: ignore[arg-type]
        pairs, sides = np.repeat(places, reads, axis=0).T
        references = np.array([_by_side(example.extras[REFERENCE]) for example in counted])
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
        return {"loss": -(F.logsigmoid(_beta(self.schema) * margins) * batch["weights"]).sum()}

    def scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        """Sum each side's log-probabilities, which stand in for `logits`, and set the reference's beside them."""
        own = zip(_sums_by_sequence(logits, examples), examples, strict=True)
        return [np.array([_by_side(sums), _by_side(example.extras[REFERENCE])]) for sums, example in own]


class PreferenceScorer(PairScorer):
    names = ("accuracy", "margin", "chosen_reward", "likelihood_accuracy")

    def outcome(self, scores: Scores, target: Any) -> Rewards:
        own, reference = scores
        chosen, rejected = (_beta(self.schema) * (own - reference)).tolist()
        return Rewards(chosen, rejected, float(own[0] - own[1]))


def _beta(schema: Schema) -> float:
    return schema.options.get("dpo_beta", BETA)


def _as_chats(record: Record) -> Iterator[Record]:
    """Make a chat of each side. Answers within the prompt are context only: they would add the same to both."""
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


def _sums_by_sequence(values: Tensor, examples: Sequence[Example]) -> list[NDArray[np.float64]]:
    """Add up a value for each position read, to one sum for each sequence of each example."""
    counts = [len(tokens.read) for example in examples for tokens in example.sequences]  # type: ignore[arg-type]
    sums = np.bincount(np.repeat(np.arange(len(counts)), counts), values.detach().cpu().numpy(), len(counts))
    return np.split(sums.astype(float), np.cumsum([len(example.sequences) for example in examples])[:-1])


def _by_side(sums: NDArray[np.float64]) -> tuple[float, float]:
    return sums[0::2].sum(), sums[1::2].sum()


TASK = Task(
    name="preference",
    reader=PreferenceReader(),
    encoder=PreferenceEncoder(),
    head=ChatHead(),
    objective=PreferenceLoss(),
    divergence=Missing("it compares each token's distribution, and DPO scores whole answers against its reference"),
    reference=Reference(REFERENCE, lambda outputs, examples: _sums_by_sequence(outputs.log_probabilities, examples)),
    scorer=PreferenceScorer(),
    predictor=ChatPredictor(),
    # A tenth of the usual rates: the loss is content with making both answers unlikely, which a high rate soon does.
    schedule=WritingSchedule(low_rates=(5e-6, 2e-5)),
    # The reference has no dropout, and with it the model would differ from that before it has learnt anything.
    defaults={"dpo_beta": BETA, "dropout": 0.0},
    usage=CHAT_USAGE,
    usage_with_pictures=PICTURE_USAGE,
)
