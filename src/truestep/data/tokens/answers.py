"""One answer as the model would generate it: the generation prompt, and then the model's part.

A template is written to show past turns, so what it makes of a finished answer may differ from that.
"""

import re
from os.path import commonprefix
from typing import NamedTuple

from truestep.core.errors import InputError
from truestep.data.tokens.chat_template import QUESTION, ChatTemplate
from truestep.readers.conversation import Conversation, Message

THINK, END_THINK = "<think>", "</think>"


class Turn(NamedTuple):
    prompt: str
    generated: str  # Up to and including what ends the turn.
    adds_thought: bool = False  # Whether it has reasoning for which the template has no place.


def generated_turn(template: ChatTemplate, history: Conversation, answer: Message) -> Turn:
    opening, (before, after) = template.opening(history), template.around(history)

    def through(message: Message) -> str:
        text = template.render(history.then(message))
        if text.endswith(after):
            # If nothing but white space ends a turn, the model could never learn to stop.
            return text.removesuffix(after) + (template.closing(after) or template.tokenizer.eos_token)
        if message.calls:  # Some templates end a call with a token of its own.
            return text.rstrip()
        raise InputError("the chat template ends this turn in a way that depends on its text.")

    text = through(answer)
    thought, bare = _split_reasoning(template, answer)
    bare_text = through(bare) if thought else text
    said = bare_text[_shared(before, bare_text) :]  # The answer and its calls.
    keeps_thought = text != bare_text
    turn = _after_prompt(template, opening, before, text, keeps_thought)

    if opening.rstrip().endswith(THINK):
        is_whole = turn and END_THINK in turn.generated and not turn.generated.lstrip().startswith(THINK)
        if turn and is_whole and turn.prompt == opening and (keeps_thought or not thought):
            return turn
        opened = opening[opening.rindex(THINK) :]
        thought = thought.lstrip() or _tagged(template, "")
        return Turn(opening, thought.removeprefix(opened if thought.startswith(opened) else THINK) + said)
    knows_tags = END_THINK in template.source and not opening.rstrip().endswith(END_THINK)
    if thought and not keeps_thought and knows_tags:
        return Turn(opening, thought + said)
    if thought and not keeps_thought:
        skips_thought = opening.rstrip().endswith(END_THINK) and THINK in opening
        return Turn(opening[: opening.rindex(THINK)] if skips_thought else opening, thought + said, adds_thought=True)
    return turn or Turn(opening, said)


def _split_reasoning(template: ChatTemplate, answer: Message) -> tuple[str, Message]:
    """The reasoning with its tags, be it a field or the start of the text, and the answer without it."""
    if answer.reasoning.strip():
        return _tagged(template, answer.reasoning.strip()), answer._replace(reasoning="")
    reasoning, found, rest = answer.content.rpartition(END_THINK)
    if not found or not reasoning.replace(THINK, "").strip():
        return "", answer
    return answer.content.removesuffix(rest.lstrip()), answer._replace(content=rest.lstrip())


def _tagged(template: ChatTemplate, reasoning: str) -> str:
    """With the tags on lines of their own, if the template writes them so."""
    gap = "\n" if re.search(rf"{THINK}(\n|\\+n)", template.source) else ""
    return f"{THINK}{gap}{reasoning}{gap}{END_THINK}{gap}{gap}"


def _after_prompt(template: ChatTemplate, opening: str, before: str, text: str, has_thought: bool) -> Turn | None:
    """The template's own rendering of the answer, or None if the generation prompt does not lead to it."""
    if text.startswith(opening):
        return Turn(opening, text.removeprefix(opening))
    differs_in_spacing = text.startswith(opening.rstrip()) and not opening.rstrip().endswith(THINK)
    skips_thought = has_thought and opening.rstrip().endswith(END_THINK)  # The prompt is for answering at once.
    if differs_in_spacing or skips_thought:
        return Turn(text[: _shared(before, text)], text[_shared(before, text) :])
    # The earlier turns read otherwise once an answer follows them, or the prompt begins the answer in another way.
    of_prompt, of_answer = _after_header(template)
    header = opening.removesuffix(of_prompt)
    rendered = text[_shared(before.removesuffix(of_answer), text) :]
    if (header + rendered).startswith(opening):
        return Turn(opening, (header + rendered).removeprefix(opening))
    return Turn(header, rendered) if has_thought else None


def _after_header(template: ChatTemplate) -> tuple[str, str]:
    """What follows the assistant's header in the generation prompt, and what does before the text of an answer."""
    opening, before = template.opening(QUESTION), template.around(QUESTION)[0]
    header = re.sub(r"<[^<>]*\Z", "", opening[: _shared(opening, before)])  # It does not end inside a tag.
    return opening[len(header) :], before[len(header) :]


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (not paths)
