"""What the tasks on sampled answers share: prompts as examples, and groups of answers as theirs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import located
from truestep.core.examples import Example, Record, Tokens
from truestep.core.forward import Forward, Outputs
from truestep.core.messages import Note, plural
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.data.tokens.omissions import Omissions
from truestep.data.tokens.store import ExampleStore
from truestep.readers.conversation import Conversation
from truestep.tasks.chat import ChatEncoder
from truestep.tasks.hints import Tensor
from truestep.tasks.parts.encoder import Encodings
from truestep.tasks.parts.loss import TokenLoss
from truestep.tasks.parts.scorer import Resampler, Scorer
from truestep.tasks.task import Missing

REFERENCE = "reference"  # An extra input: each token's log-probability under the starting model.
# Dropout would make the model that is trained another than the one that has sampled.
SAMPLING = {"max_new_tokens": 512, "temperature": 1.0, "dropout": 0.0, "select": "best", "eval_every": 50}
NO_METHODS = Missing("it compares predictions for a row's own answer, and here the model samples its answers")


class Answer(NamedTuple):
    ids: list[int]  # As they were sampled, with the end token.
    text: str
    is_finished: bool
    entropy: float  # Summed over its tokens.
    reward: float = math.nan  # The weighted sum. NaN where no reward has an opinion.
    rewards: Mapping[str, float] = {}  # Likewise, each by itself.
    details: Mapping[str, Any] = {}  # What a reward function has logged of it.
    divergence: float | None = None  # From a teacher, summed over its tokens. Only evaluation has it.


class Group(NamedTuple):
    """A prompt, whose target is its `Problem`, and its answers."""

    prompt: Example
    answers: Sequence[Answer]

    @property
    def rewards(self) -> NDArray[np.float64]:
        return np.array([answer.reward for answer in self.answers])

    @property
    def has_spread(self) -> bool:
        return len({answer.reward for answer in self.answers if not math.isnan(answer.reward)}) > 1

    def example(self, place: int, row: int, **extras: float) -> Example:
        """Make an answer an example, from its sampled ids. `row` is its number in the batch."""
        prompt, ids = self.prompt.sequences[0].ids, np.array(self.answers[place].ids)
        tokens = Tokens(np.concatenate([prompt, ids[:-1]]), read=np.arange(len(ids)) + len(prompt) - 1)
        return Example(row, (tokens,), ids, {**self.prompt.extras, **{name: [one] for name, one in extras.items()}})


class PromptEncoder(ChatEncoder):
    """An example is a prompt as generation gets it. One that leaves no room for an answer has no position to read."""

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        template, file = ChatTemplate(self.tokenizer), None
        omissions, length = Omissions(template), self.schema.max_length or self.tokenizer.model_max_length
        for row, record in enumerate(records):
            conversation, place = Conversation.of(record), record.place or f"row {row + 1}"
            with located(file := conversation.file, place):
                ids = np.array(template.ids(template.opening(omissions.prompt(conversation, place))))
            is_long = len(ids) >= length
            tokens = Tokens(ids[:1] if is_long else ids, read=np.array([] if is_long else [len(ids) - 1], dtype=int))
            problem = record.target and replace(record.target, place=", ".join(filter(None, (file, place))))
            yield Example(row, (tokens,), problem), is_long
        notes.extend(omissions.notes(file))

    def describe_cuts(self, examples: ExampleStore, truncated: int, name: str | None) -> Iterator[Note]:
        lack = f"no room for an answer within {self.schema.max_length} tokens"
        if truncated == len(examples) > 0:
            yield Note(f"{name}: every prompt leaves {lack}. Raise --max-length, or choose a longer model.", "refusal")
        elif truncated:
            yield Note(f"{name}: {plural(truncated, 'prompt')} left out, with {lack}.", "warning")


def has_room(prompt: Example) -> bool:
    return (read := prompt.sequences[0].read) is not None and len(read) > 0


class SampledLoss(TokenLoss):
    """A loss over sampled tokens, which a run's batch source makes examples for."""

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """Make the examples of a global batch."""
        places = ((group, place) for group in groups for place in range(len(group.answers)))
        return [group.example(place, row) for row, (group, place) in enumerate(places)]


@runtime_checkable
class Taught(Protocol):
    """A loss that is all a teacher's, and not a term beside the labels'."""

    def with_teacher(self, teacher: Forward, samples: Sequence[Example]) -> Any: ...

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]: ...

    def divergence(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]: ...


class AnswerScorer(Scorer):
    """Each outcome is a `Group`. An interval draws the prompts anew, each with all of its answers."""

    def resampler(self, outcomes: Sequence[Group]) -> Resampler:
        shares = [_shares(group) for group in outcomes]
        names = dict.fromkeys(name for one in shares for name in one)
        sums = np.array([[one.get(name, (0, 0)) for name in names] for one in shares], dtype=float)

        def score(rows: NDArray[np.integer]) -> dict[str, float]:
            totals = zip(names, sums[rows].sum(0).tolist(), strict=True)
            return {name: total / count if count else math.nan for name, (total, count) in totals}

        return score


def _shares(group: Group) -> dict[str, tuple[float, float]]:
    """Give each metric's sum over a prompt's answers, and the number of what it is a mean over."""
    answers, tokens = group.answers, sum(len(answer.ids) for answer in group.answers)
    by_name = {f"reward_{name}": [answer.rewards[name] for answer in answers] for name in answers[0].rewards}
    by_name = {"reward": [answer.reward for answer in answers], **by_name} if by_name else {}
    divergences = [answer.divergence for answer in answers if answer.divergence is not None]
    return {
        **{name: (np.nansum(values), np.isfinite(values).sum()) for name, values in by_name.items()},
        **({"kl": (sum(divergences), tokens)} if divergences else {}),
        "length": (tokens, len(answers)),
        "cut_off": (sum(not answer.is_finished for answer in answers), len(answers)),
        "entropy": (sum(answer.entropy for answer in answers), tokens),
    }
