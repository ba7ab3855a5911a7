"""A reward model: one score for a prompt with an answer, learnt from pairs (Ouyang et al., 2022).

An example has the chosen side's sequence and then the rejected one's. To predict, it has one for each answer given.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import located
from truestep.core.examples import Example, Record, Schema, Tokens, Usage
from truestep.core.messages import Note
from truestep.data.tokens.answers import END_THINK, THINK, Turn
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.data.tokens.omissions import Omissions
from truestep.data.tokens.tokenise import tokenise
from truestep.readers.conversation import Conversation, Message
from truestep.readers.formats.cells import listing
from truestep.readers.layouts.pairs import Pair
from truestep.readers.pairs import RewardReader
from truestep.tasks.hints import Pretrained, Tensor
from truestep.tasks.pairs import PairScorer
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import SequenceHead
from truestep.tasks.parts.loss import Loss, Scores, kl_divergence
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.task import Task


class RewardEncoder(Encoder):
    takes = ("chat_template",)

    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        if pretrained.tokenizer.cls_token is None:
            pretrained.require_template_known()
        return super().fitted(pretrained, max_length)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        is_encoder = self.tokenizer.chat_template is None and self.tokenizer.cls_token is not None
        omissions, file, unused = None, None, dict[str, None]()
        for row, record in enumerate(records):
            sides, place = _sides(record), record.place or f"row {row + 1}"
            with located(file := sides[0].file, place):
                if is_encoder or all(len(side.messages) == 1 for side in sides):
                    encoded = [self._as_texts(side) for side in sides]
                    unused |= dict.fromkeys(name for side in sides for one in side.messages for name in one.fields)
                else:
                    omissions = omissions or Omissions(ChatTemplate(self.tokenizer))
                    encoded = [self._as_chat(side, omissions, place) for side in sides]
            sequences, cut = zip(*encoded, strict=True)
            yield Example(row, sequences, record.target), any(cut)
        if unused:
            notes.append(Note(f"{file or 'the input'}: of the messages' fields, not used: {listing(unused)}."))
        if omissions:
            notes.extend(omissions.notes(file))

    def _as_texts(self, side: Conversation) -> tuple[Tokens, bool]:
        """Tokenise all before the last message, and that message, as a pair. A text alone stays one."""
        *earlier, last = map(_spelled_out, side.messages)
        if len(earlier) > 1:
            earlier = [f"{message.role.title()}: {text}" for message, text in zip(side.messages, earlier, strict=False)]
        prompt = "\n\n".join([*map(json.dumps, side.tools), *earlier])
        return next(tokenise([(prompt, last) if earlier else (last,)], self.tokenizer, self.schema.max_length))

    def _as_chat(self, side: Conversation, omissions: Omissions, place: str) -> tuple[Tokens, bool]:
        """Tokenise a rendered conversation. A long one keeps its end, which is where two answers differ."""
        side = omissions.answered(side, place)
        text, last = omissions.template.render(side), side.messages[-1]
        if adds_thought := last.reasoning.strip() not in text:
            tagged = last._replace(content=f"{THINK}{last.reasoning}{END_THINK}{last.content}", reasoning="")
            text = omissions.template.render(side.before(-1).then(tagged))
        omissions.check_answers(side, {len(side.messages) - 1: Turn("", text, adds_thought)}, place)
        ids = np.array(omissions.template.ids(text), dtype=np.int32)
        kept = ids[-(self.schema.max_length or len(ids)) :]
        return Tokens(kept), len(kept) < len(ids)


class RewardLoss(Loss):
    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        """Mark the rows of the chosen sides."""
        return np.tile(np.array([1, 0], dtype=np.float32), len(examples))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -_log_chances(logits) * targets


class RewardPredictor(RowPredictor):
    def prediction(self, scores: Scores, record: Record) -> Prediction:
        """Give one answer's reward, or each one's by its column. An empty answer has none."""
        named = zip(record.details.items(), scores[:, 0].tolist(), strict=True)
        rewards = {name: reward if _has_answer(side) else None for (name, side), reward in named}
        return Prediction(rewards if len(rewards) > 1 else next(iter(rewards.values())))

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        if not isinstance(prediction.value, dict):
            return super().cells(prediction)
        return {f"prediction_{name}": reward for name, reward in prediction.value.items()}


def _log_chances(logits: Tensor) -> Tensor:
    """Compute each side's log-chance to win: the softmax of two rewards is the sigmoid of their difference."""
    return logits.reshape(-1, 2).log_softmax(-1).flatten()


def _sides(record: Record) -> list[Conversation]:
    details = record.details
    return [details.chosen, details.rejected] if isinstance(details, Pair) else list(details.values())


def _has_answer(side: Conversation) -> bool:
    return bool(side.messages[-1].text.strip())


def _spelled_out(message: Message) -> str:
    """Write a message out with its reasoning and its calls, for a model without a template."""
    calls = message._replace(content="", reasoning="").text
    return "\n".join(filter(None, (message.reasoning, message.content, calls)))


TASK = Task(
    name="reward",
    reader=RewardReader(),
    encoder=RewardEncoder(),
    # Any published model with one output counts as a regression model.
    head=SequenceHead(outputs=("reward",), keeps=("regression",)),
    objective=RewardLoss(),
    divergence=kl_divergence(lambda logits, _: _log_chances(logits)),
    scorer=PairScorer(),
    predictor=RewardPredictor(),
    usage=Usage("text-classification", sample='("A prompt", "An answer")'),
)
