"""A tokenizer's chat template: what it gives the model to answer, and what it writes around an answer.

Nothing is assumed about a template. All is found by rendering conversations, some with a marker for an answer.
"""

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from truestep.core.errors import InputError, first_line
from truestep.core.messages import say
from truestep.core.pictures import Picture
from truestep.data.tokens.framing import Framing, framing_of
from truestep.data.tokens.picture_processor import processor_for
from truestep.readers.conversation import ASSISTANT, REASONING, Conversation, Json, Message

MARKER = "\ue000answer\ue000"
# With the real date, the same file would give other tokens on another day, and a stopped run could not resume.
TRAINING_DATE = datetime(2026, 1, 1, 12)
PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n"
    "{% if message.role == 'assistant' %}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ (message.content or '').rstrip() }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}"
    "{% else %}{{ message.content | trim }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
QUESTION = Conversation([Message("user", "a")])
# A template may write these too, but they are part of what a message says. So is an added token that is a word.
_CONTENT_TAG = re.compile(r"(?i)\W+(\w+:)?(think\w*|reasoning|tool_(call|response)s?)\W+|[\w\s]+")


class ChatTemplate:
    """A tokenizer without a template is given the plain one, and is saved with it.

    The template is told that it is `date`, or with None reads the clock.
    """

    def __init__(self, tokenizer: Any, date: datetime | None = TRAINING_DATE) -> None:
        if tokenizer.eos_token is None:
            raise InputError("chat needs a model that generates text, and this one's tokenizer has no end token.")
        if tokenizer.chat_template is None:
            say('The model has no chat template, so it gets a plain one ("User:", "Assistant:") and is saved with it.')
            begins = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
            tokenizer.chat_template = "{{ bos_token }}" * begins + PLAIN_TEMPLATE
        self.tokenizer, self.date = tokenizer, date
        self.source = str(tokenizer.chat_template)  # Some tokenizers have a dict of several.
        self.reads_clock = "strftime_now" in self.source
        self.added_tokens = {token for token in tokenizer.get_added_vocab() if token.strip()}

    @cached_property
    def end_of_turn(self) -> str:
        """The text at which generation stops."""
        return self.closing(self.around(QUESTION)[1]).strip() or self.tokenizer.eos_token

    def ids(self, text: str) -> list[int]:
        return self.framing.encode(text)["input_ids"]

    @cached_property
    def framing(self) -> Framing:
        """Find the tokens that the template writes around plain messages of each role."""
        answered = QUESTION.then(Message(ASSISTANT, "b"))
        with_system = Conversation([Message("system", "c"), *QUESTION.messages])
        texts = []
        for conversation in (answered, QUESTION, with_system, answered.then(Message("tool", "d"))):
            with suppress(InputError):  # Not every template has every role.
                texts.append(self.render(conversation, prompt=conversation is not answered))
        text = "".join(texts)
        written = (token for token in self.added_tokens if token in text and not _CONTENT_TAG.fullmatch(token))
        return framing_of(self.tokenizer, frozenset(written))

    def escaped(self, conversation: Conversation) -> Conversation:
        """The conversation as it is to be rendered, so that `ids` can tell its texts from the template's."""
        escaped = self.framing.escaped
        messages = [Message(*escaped(message)) for message in conversation.messages]
        return conversation._replace(messages=messages, tools=escaped(conversation.tools))

    def opening(self, history: Conversation) -> str:
        """What the model is given when it is to answer."""
        if history.messages and (prompt := self.render(history, prompt=True)) != self.render(history):
            return prompt
        return self.around(history)[0].rstrip(" ")

    def around(self, history: Conversation) -> tuple[str, str]:
        """What the template writes before and after the next answer."""
        before, found, after = self.render(history.then(Message(ASSISTANT, MARKER))).rpartition(MARKER)
        if not found:
            raise InputError("the chat template leaves out the assistant's messages.")
        return before, after

    def closing(self, after: str) -> str:
        """What follows an answer, up to the token that ends its turn."""
        ends = [after.index(token) + len(token) for token in self.added_tokens if token in after]
        return after[: min(ends)] if ends else after.rstrip()

    def without_framing(self, generated: str) -> str:
        """An answer without the white space that the template has the model write around it. Indentation stays."""
        return generated.removeprefix(self._lead).rstrip()

    @cached_property
    def _lead(self) -> str:
        lead = self.around(QUESTION)[0].removeprefix(self.opening(QUESTION))
        return lead if lead.isspace() else ""

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        has_calls = any(message.calls for message in conversation.messages)
        text = self._apply(conversation, prompt, has_calls and self._takes_arguments_as_text, self._needs_parts)
        pictures = [picture for message in conversation.messages for picture in message.pictures]
        return self._with_placeholders(text, pictures) if pictures else text

    def _with_placeholders(self, text: str, pictures: Sequence[Picture]) -> str:
        """Put all of each picture's tokens where the template has written one token, or has left its mark."""
        processor = processor_for(self.tokenizer)
        first, *rests = re.split(
            "|".join([re.escape(processor.stock.image_token), *(one.mark for one in pictures)]), text
        )
        if len(rests) != len(pictures):
            raise InputError("the chat template drops or repeats a picture. Give another with --chat-template.")
        return first + "".join(
            processor.placeholder(one).text + rest for one, rest in zip(pictures, rests, strict=True)
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates that know of pictures take a message's content only as a list of typed parts."""

        def shows_text(as_parts: bool) -> bool:
            with suppress(InputError):
                return MARKER in self._apply(Conversation([Message("user", MARKER)]), True, False, as_parts)
            return False

        return "image" in self.source and not shows_text(as_parts=False) and shows_text(as_parts=True)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most templates write a call's arguments out themselves. A few print them as they come."""
        arguments = {"city": "Oslo"}
        function = {"name": "find", "arguments": arguments}
        call = Message(ASSISTANT, "", calls=[{"id": "call00001", "type": "function", "function": function}])
        try:
            return repr(arguments) in self._apply(QUESTION.then(call), prompt=False, as_text=False)
        except InputError as error:
            return isinstance(error.__cause__, TypeError)

    def _apply(self, conversation: Conversation, prompt: bool, as_text: bool, as_parts: bool = False) -> str:
        messages = [_for_template(message, as_text) for message in conversation.messages]
        for fields, message in zip(messages, conversation.messages, strict=True):
            if as_parts or (message.pictures and "image" in self.source):
                fields["content"] = _parts(message)
        options = {"tools": list(conversation.tools) or None, "add_generation_prompt": prompt, "tokenize": False}
        try:
            with self._clock():
                return self.tokenizer.apply_chat_template(messages, **options)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # A template is a program, and can fail as any other.
            raise InputError(f"the model's chat template refuses this conversation: {first_line(error)}") from error

    def _clock(self) -> AbstractContextManager[None]:
        if self.date is None or not self.reads_clock:
            return nullcontext()
        from truestep.core.transformers_patches import patched  # It takes seconds to import.

        return patched("clock", datetime=SimpleNamespace(now=lambda: self.date))


def _for_template(message: Message, arguments_as_text: bool) -> Json:
    fields = {**message.fields, "role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(REASONING, message.reasoning)
    if message.calls:
        fields["tool_calls"] = [_with_text_arguments(call) if arguments_as_text else call for call in message.calls]
    return fields


def _parts(message: Message) -> list[Json]:
    first, *rests = re.split("|".join(picture.mark for picture in message.pictures) or "(?!)", message.content)
    parts = [{"type": "text", "text": first}] if first or not rests else []
    for text in rests:
        parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
    return parts


def _with_text_arguments(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
