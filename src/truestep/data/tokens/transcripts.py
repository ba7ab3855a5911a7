"""From a conversation to tokens, of which the assistant's alone are targets."""

from bisect import bisect_right
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from truestep.core.examples import Example, Integers, Tokens
from truestep.data.tokens.answers import END_THINK, THINK, Turn, generated_turn
from truestep.data.tokens.chat_template import QUESTION, ChatTemplate
from truestep.readers.conversation import ASSISTANT, Conversation, Message

# In a schema's options, where its length is the model's limit: an answer that would lose its end is not taught.
WHOLE_ANSWERS = "whole_answers"


class Transcript(NamedTuple):
    """A rendered conversation that ends with an answer, and the range of characters of each answer to learn."""

    text: str
    answers: list[tuple[int, int]]


class Transcriber:
    def __init__(self, template: ChatTemplate, max_length: int, whole_answers: bool = False) -> None:
        self.template, self.max_length, self.whole_answers = template, max_length, whole_answers
        self._rewrites = cache(self._rewrites_earlier_answers)

    def turns(self, conversation: Conversation) -> dict[int, Turn]:
        """The answers to learn, by their place, up to the first that begins beyond `max_length`."""
        turns, characters = {}, self.max_length
        for place, message in enumerate(conversation.messages):
            if message.is_target:
                turns[place] = turn = generated_turn(self.template, conversation.before(place), message)
                if len(turn.prompt) > characters and place < len(conversation.messages) - 1:
                    if (tokens := len(self.template.ids(turn.prompt))) > self.max_length:
                        break
                    characters = len(turn.prompt) * self.max_length // max(tokens, 1)  # Where to count again.
        return turns

    def example(self, row: int, conversation: Conversation, turns: dict[int, Turn]) -> tuple[Example, bool]:
        """The example, and whether any of its targets lie beyond `max_length`."""
        sequences, targets, is_cut = [], [], False
        for ids, answers in map(self._tokens, _transcripts(turns)):
            fitting = (one for one in answers if not self.whole_answers or one.max(initial=0) < self.max_length)
            kept = np.concatenate([answers[0][:0], *(one[one < self.max_length] for one in fitting)])
            is_cut |= len(kept) < sum(map(len, answers))
            # No position attends to what follows it, so the tokens after the last target would be wasted work.
            sequences.append(Tokens(ids[: kept.max(initial=0) + 1], read=kept - 1))
            targets.append(ids[kept])
        # A sequence that lies beyond the limit keeps its first token. The digests of stopped runs count those.
        beyond = [message for message in conversation.messages[max(turns) :] if message.is_target]
        empty = Tokens(ids[:1], read=kept[:0])
        sequences += [empty for earlier, _ in pairwise(beyond) if self._rewrites(END_THINK in earlier.content)]
        return Example(row, tuple(sequences), np.concatenate(targets)), is_cut

    def _tokens(self, transcript: Transcript) -> tuple[Integers, list[Any]]:
        """The transcript's tokens, and for each answer the positions of its targets."""
        encoding = self.template.framing.encode(transcript.text, return_offsets_mapping=True)
        ids, spans = encoding["input_ids"], encoding["offset_mapping"]
        for start, _ in transcript.answers:
            if transcript.text[start : start + 1].isspace():
                self._split_white_space(ids, spans, start)
        # A token goes by its last character, since it may begin with the space that ends the prompt.
        ends = np.array([end for _, end in spans])
        targets = [np.flatnonzero((start < ends[1:]) & (ends[1:] <= end)) + 1 for start, end in transcript.answers]
        return np.array(ids, dtype=np.int32), targets

    def _split_white_space(self, ids: list[int], spans: list[tuple[int, int]], start: int) -> None:
        """A prompt's last line break may have merged with the answer's indentation, which in generation it cannot."""
        tokenizer, at = self.template.tokenizer, bisect_right(spans, start, key=lambda span: span[1])
        if at == len(ids):
            return
        (left, right), token = spans[at], tokenizer.convert_ids_to_tokens(ids[at])
        if left < start and len(token) == right - left:
            tokenize = tokenizer.backend_tokenizer.model.tokenize
            of_prompt, of_answer = tokenize(token[: start - left]), tokenize(token[start - left :])
            ids[at : at + 1] = [piece.id for piece in (*of_prompt, *of_answer)]
            spans[at : at + 1] = [(left, start)] * len(of_prompt) + [(start, right)] * len(of_answer)

    def _rewrites_earlier_answers(self, with_reasoning: bool) -> bool:
        answer = Message(ASSISTANT, f"{THINK}b{END_THINK}c" if with_reasoning else "c")
        histories = [QUESTION, QUESTION.then(answer).then(Message("user", "d"))]
        first, second = ("".join(generated_turn(self.template, history, answer)[:2]) for history in histories)
        return not second.startswith(first)


def _transcripts(turns: dict[int, Turn]) -> list[Transcript]:
    """One transcript, unless the template rewrites earlier turns: each answer keeps the context it had then."""
    found: list[Transcript] = []
    for prompt, generated, _ in turns.values():
        text = prompt + generated
        earlier = found.pop().answers if found and text.startswith(found[-1].text) else []
        found.append(Transcript(text, [*earlier, (len(prompt), len(text))]))
    return found
