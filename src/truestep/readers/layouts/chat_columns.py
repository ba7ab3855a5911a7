"""Which columns of a table make up a conversation, and which say something about it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.core.messages import say
from truestep.readers.conversation import ASSISTANT
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, Cells, list_of, name_key, quote, text_of
from truestep.readers.layouts.columns import Clues, find_choices
from truestep.readers.layouts.messages import (
    SWITCHES,
    SYSTEM,
    THINKING,
    TOOLS,
    TRUTH,
    holds_messages,
    messages_in,
    plays,
)
from truestep.readers.layouts.shown import shown_columns
from truestep.readers.layouts.survey import Column, Survey
from truestep.readers.layouts.tool_calls import holds_tools

# Of each, the first that a file has is taken.
PROMPTS = ("instruction", "prompt", "question", "problem", "query", "user", "input")
CAPTIONS = ("caption", "description", "text")
CONTEXTS = ("input", "context")
RESPONSES = ("output", "response", "completion", "solution", "answer", "assistant", "reply", *names.SEVERAL_ANSWERS)
_SOLUTIONS = ("answer", "finalanswer", "correctanswer", "solution", "result", "output")
VERDICTS = ("label", "ktotag", "verdict", "correct", "iscorrect", "correctness", "accepted", "desirable", "passed")
_VERDICT = TRUTH | {"yes": True, "no": False}


def find_columns(clues: Clues) -> tuple[tuple[str, ...], str | None]:
    """The prompt's columns, if their names or their content tell, and the response's."""

    def first(wanted: Sequence[str | None], but: Sequence[str | None]) -> tuple[str, ...]:
        found = (clues.survey.table.find(name) for name in wanted if name)
        return tuple(column for column in found if column and column not in but)[:1]

    asked, survey = clues.asked, clues.survey
    if caption := caption_column(clues):
        return survey.table.pictures, caption
    aside = {"history", *(name for name in preference_columns(survey) if _side_of(survey[name]) is not None)}
    prompt = asked.text or clues.known_columns(clues.known.text)
    prompt = prompt or _conversation_column(survey, [name for name in survey.columns if name not in aside])
    if not prompt and (prompt := first(PROMPTS, [asked.label, user_names(survey)])):
        prompt += first(CONTEXTS, [asked.label, *prompt])
    prompt = prompt or _conversation_column(survey, [name for name in survey.columns if name == asked.label])
    prompt = prompt or _conversation_column(survey, [name for name in survey.columns if name in aside])
    response = first([asked.label, clues.known.label, *RESPONSES], prompt)
    if not response and prompt and holds_conversations(survey[prompt[0]]):
        response = prompt
    return prompt, next(iter(response), None)


def caption_column(clues: Clues) -> str | None:
    """Find the text to write for each picture, in a table that has no more than those two."""
    pictures = clues.survey.table.pictures
    others = [column for column in clues.columns(pictures) if not column.is_bookkeeping]
    is_one = clues.labelled and len(pictures) == len(others) == 1 and set(clues.asked.text) <= set(pictures)
    return others[0].name if is_one and others[0].key in (*CAPTIONS, *RESPONSES[:3]) else None


def holds_conversations(column: Column) -> bool:
    return any(map(holds_messages, islice(column.values, 10)))


def verdict_columns(survey: Survey, schema: Schema | None = None) -> list[str]:
    """Those that say whether to learn each answer.

    A `label` of 0 and 1 may as well be a class, until a `schema` says that it stands beside a chat or a `completion`.
    """
    read = () if schema is None else (*schema.text, *filter(None, [schema.label]))
    is_judged = any(name_key(name) == "completion" or holds_conversations(survey[name]) for name in read)

    def is_verdict(column: Column) -> bool:
        values = {value.lower() for value in column.values}
        allowed = {"true", "false"} if column.key == "label" and not is_judged else set(_VERDICT)
        return (column.last_key in VERDICTS or column.key in SWITCHES) and bool(values) and values <= allowed

    return [name for name, column in survey.columns.items() if name not in read and is_verdict(column)]


def is_marked_false(cells: Cells, verdicts: Iterable[str]) -> bool:
    return any(_VERDICT.get(text_of(cells[name]).lower()) is False for name in verdicts)


def has_only_pairs(clues: Clues) -> bool:
    """Whether the rows have preference pairs and no answer of their own, nor a label that says what to learn."""
    pair, response = preference_columns(clues.survey), find_columns(clues)[1]
    if not pair or clues.asked.label or any(column.key in names.LABEL for column in clues.columns(())):
        return False
    return response is None or response in pair or not ends_with_answer(clues.survey[response])


def refuse_preferences(clues: Clues, response: str | None) -> None:
    """Refuse pairs as chats, unless a model, an earlier file or a column's name has settled which is the answer."""
    is_settled = response and (response == clues.known.label or _is_own_answer(clues.survey[response]))
    if clues.labelled and has_only_pairs(clues) and not is_settled:
        raise InputError(
            f'{clues.survey.table.name} holds preference pairs ("chosen" and "rejected"). To compare the two, give '
            f"--task preference. To learn the chosen answers alone, give --task chat --label "
            f"{preference_columns(clues.survey)[0]}."
        )


def _is_own_answer(column: Column) -> bool:
    return _side_of(column) is None and ends_with_answer(column)


def refuse_answer_as_prompt(clues: Clues, schema: Schema) -> None:
    """Where each side holds the whole dialogue as one text, the other side would pass for the prompt."""
    others = {*preference_columns(clues.survey)} - {schema.label}
    if schema.label and not clues.asked.text and others.intersection(schema.text):
        raise InputError(
            f"{clues.survey.table.name} has no prompt beside its preference pairs. "
            'Give each row a "prompt", or write the chosen dialogue as a list of messages.'
        )


def refuse_classes_beside(clues: Clues, prompt: Sequence[str], response: str) -> None:
    for column in clues.columns({*prompt, response}):
        is_class = column.last_key in names.LIKELY_LABEL and column.repeats and len(column.values) > 1
        if is_class and column.name not in verdict_columns(clues.survey):
            raise InputError(
                f"{clues.survey.table.name}: the model could learn to write {quote(response)} or to predict "
                f"{quote(column.name)}. Say which with --task chat or --label {quote(column.name)}."
            )


def refuse_answers_as_classes(clues: Clues) -> None:
    """For a model that writes: it could learn a question's answer as a text, as a class or as a value."""
    answer = clues.named(_SOLUTIONS, clues.asked.text)
    is_labelled = clues.asked.label not in (None, answer) or (not clues.asked.label and clues.named(names.LABEL))
    if answer and not is_labelled and not find_choices(clues):
        raise InputError(
            f"{clues.survey.table.name}: this model could learn to write {quote(answer)}, or to predict it as a class "
            f"or a value. Say which with --task chat --label {quote(answer)}, --task classification or "
            "--task regression."
        )


def announce_other_columns(survey: Survey, schema: Schema) -> None:
    """Say what each column beside the prompt and the response is read as."""
    _remark_on_rewriting(survey, schema)
    others = [one for name, one in survey.columns.items() if name not in (*schema.text, *schema.choices, schema.label)]
    for column in others:
        if set(column.values) - {"[]"} and (meaning := _meaning(column, survey, schema)):
            say(f"{survey.table.name}: {quote(column.name)} is read as {meaning}.")
        # It is as often a judge's reasoning as the model's own.
        elif column.key == "reasoning" and schema.label:
            say(
                f'{survey.table.name}: to learn {quote(column.name)} before each answer, rename it "reasoning_content".'
            )
    if schema.label and (pair := preference_columns(survey)) and set(pair) <= {column.name for column in others}:
        say(f"{survey.table.name}: to learn from its preference pairs instead, give --task preference.")


def _meaning(column: Column, survey: Survey, schema: Schema) -> str | None:
    if column.name in shown_columns(schema, survey.table.pictures):
        return "the pictures"
    if plays(column.name, SYSTEM):
        return "the system message"
    if plays(column.name, TOOLS) and any(map(holds_tools, column.values)):
        return "the tools that the model may call"
    if column.name == "history" and any(map(list_of, column.values)):
        return None if not schema.text or holds_conversations(survey[schema.text[0]]) else "the earlier turns"
    if schema.choices:  # Of two answers, it would not tell which it is about.
        return None
    if schema.label and column.key in THINKING and not set(column.values) <= set(TRUTH):
        return "the reasoning of the last answer"
    return "a verdict on the answer" if schema.label and column.name in verdict_columns(survey, schema) else None


def _conversation_column(survey: Survey, candidates: Sequence[str]) -> tuple[str, ...]:
    return next(((name,) for name in candidates if holds_conversations(survey[name])), ())


def preference_columns(survey: Survey) -> list[str]:
    """List the chosen side's column, then the rejected one's. Beside a rejected one alone, the row's is chosen."""
    chosen, rejected = ([name for name, one in survey.columns.items() if _side_of(one) == side] for side in (0, 1))
    if rejected and not chosen:
        free = [column for name, column in survey.columns.items() if name not in rejected and name != "history"]
        own = [column.name for key in RESPONSES for column in free if column.key == key]
        own += [column.name for column in free if holds_conversations(column) and ends_with_answer(column)]
        chosen = own[:1]
    return [*chosen[:1], *rejected, *chosen[1:]] if chosen and rejected else []


def _side_of(column: Column) -> int | None:
    """Tell by its name, such as `chosen.value`, whether a column holds chosen answers (0) or rejected ones (1)."""
    nouns = ("", "value", "content", "text", "message", "messages", "conversation", "conversations", *RESPONSES)
    for side, words in enumerate(names.SIDE_WORDS):
        word = next((word for word in words if word in column.key and column.key.replace(word, "") in nouns), None)
        if word and (word in names.SIDES or (column.words > 1.5 and (column.key != word or word.endswith("ed")))):
            return None if {value.lower() for value in column.values} <= set(TRUTH) else side
    return None


def ends_with_answer(column: Column) -> bool:
    if not holds_conversations(column):
        return bool(column.values)
    for cell in islice(column.values, 10):
        with suppress(InputError):  # Reading the row will name it.
            if any(message.role == ASSISTANT for message in messages_in(cell)[-1:]):
                return True
    return False


def user_names(survey: Survey) -> str | None:
    """A column "user" that tells who wrote, and not what: it has no sentences, and no "assistant" answers it."""
    user = survey.table.find("user")
    return user if user and survey[user].words < 3 and not survey.table.find("assistant") else None


def repeats_prompt(survey: Survey, schema: Schema, answers: Sequence[str]) -> bool:
    """Tell whether nearly all answers begin with their prompt. In a few, it may be an echo that is meant."""
    rows = [row.cells for row in islice(survey.table, 200) if all(row.cells[name] for name in answers)]
    repeating = sum(all(without_prompt(one, schema, name) != one[name] for name in answers) for one in rows)
    return repeating >= 0.9 * len(rows) > 0


def without_prompt(cells: Cells, schema: Schema, name: str) -> Cell:
    """Give an answer's cell without the words of the prompt that it begins with, if it goes on after them."""
    texts = [cells[column] for column in schema.text]
    if not all(isinstance(text, str) for text in (*texts, cells[name])) or not (words := " ".join(texts).split()):
        return cells[name]
    parts = cells[name].split(maxsplit=len(words))
    if parts[:-1] == words:
        return parts[-1]
    # Without a space between them, as in a script that has none.
    rest = cells[name].strip().removeprefix(prompt := "".join(texts).strip())
    is_parted = (
        rest != cells[name].strip() and rest[:1].isalnum() and not (prompt[-1].isascii() and prompt[-1].isalnum())
    )
    return rest if is_parted else cells[name]


def _remark_on_rewriting(survey: Survey, schema: Schema) -> None:
    """Say where a conversation's tools, their replies or its system message are not taken as they are written."""
    for name, column in survey.columns.items():
        if plays(name, SYSTEM) and column.holds_lists:
            survey.remark(f"the text blocks in {quote(name)} are joined")
    texts = (value for name in (*schema.text, *schema.choices) for value in survey[name].values)
    if any("<tool_response>" in text or "<tools>" in text for text in texts):
        survey.remark("tools and their replies that are written out already are not wrapped again")
