"""A conversation, in the form that chat templates take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from truestep.core.examples import Record
from truestep.core.pictures import Picture

ASSISTANT = "assistant"
REASONING = ("reasoning_content", "thinking", "reasoning")  # Files and templates differ in the name.

Json = dict[str, Any]


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: Sequence[Json] = ()  # In OpenAI's form, with the arguments as an object.
    fields: Mapping[str, Any] = {}  # Any others, such as `name`. The template may read them.
    excluded: bool = False  # An answer that is context only.
    reasoning_name: str = REASONING[0]  # As the file has it.
    pictures: Sequence[Picture] = ()  # Those whose marks are in the content, in order.

    @property
    def is_target(self) -> bool:
        return self.role == ASSISTANT and not self.excluded

    @property
    def text(self) -> str:
        """What stands for the message where rows are shown or compared."""
        calls = (f"{call['function']['name']}({call['function']['arguments']})" for call in self.calls)
        return self.content or " ".join(calls) or self.reasoning


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Json] = ()
    file: str | None = None

    @classmethod
    def of(cls, record: Record) -> "Conversation":
        """A record without details has the messages as its texts, and their roles as its target."""
        return record.details or cls(list(map(Message, record.target or ("user",), record.texts)))

    def record(self) -> Record:
        texts, roles = zip(*((message.text, message.role) for message in self.messages), strict=True)
        return pictured(Record(texts, roles, details=self), self.messages)

    def before(self, turn: int) -> "Conversation":
        return self._replace(messages=self.messages[:turn])

    def then(self, message: Message) -> "Conversation":
        return self._replace(messages=[*self.messages, message])


def pictured(record: Record, messages: Sequence[Message]) -> Record:
    """Add the messages' pictures to their record. Rows about one picture stay on one side of a hold-out."""
    pictures = tuple(picture for message in messages for picture in message.pictures)
    return record._replace(pictures=pictures, group=pictures[0].digest) if pictures else record
