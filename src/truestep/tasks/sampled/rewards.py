"""The three kinds of reward: the row's answer, a function with TRL's signature, and a reward model."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch

from truestep.core.errors import InputError, located
from truestep.core.examples import Record, Schema
from truestep.core.functions import is_code, load_function, source_digest
from truestep.core.messages import warn
from truestep.core.settings import suggestion
from truestep.models.choose import choose_runner
from truestep.models.digests import weights_digest
from truestep.models.loading import Pretrained
from truestep.models.runner import Runner
from truestep.readers.conversation import ASSISTANT, Message
from truestep.readers.formats.cells import listing
from truestep.readers.prompts import Problem
from truestep.tasks.reward import TASK as REWARD_MODEL
from truestep.tasks.sampled.answers import Answer
from truestep.tasks.sampled.final_answers import is_right, library
from truestep.tasks.table import task_for, trained_for

ANSWER = "answer"
_OF_EVERY_CALL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_CHATS_AT_ONCE = 8


class Call(NamedTuple):
    """The answers to score, each beside its row, and the means for a function to log with."""

    problems: Sequence[Problem]
    answers: Sequence[Answer]
    state: SimpleNamespace
    log_extra: Callable[[str, Sequence[Any]], None] = lambda column, values: None
    log_metric: Callable[[str, float], None] = lambda name, value: None


class Reward(Protocol):
    name: str
    digest: str  # By which a resumed run knows it.

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse rows that it cannot judge."""
        return

    def __call__(self, call: Call) -> Any:
        """Return a number or None for each answer."""


def column_names(problems: Sequence[Problem]) -> list[str]:
    return list(dict.fromkeys(name for problem in problems for name in problem.columns))


def load_reward(given: Any, device: torch.device) -> Reward:
    if given == ANSWER:
        return RowAnswer()
    if is_code(given) or str(given).lower().endswith(".py"):
        return Function(given)
    if not Path(given).exists() and (hint := suggestion(str(given), [ANSWER])):
        raise InputError(f"--reward {given}: no such model.{hint}")
    with located(f"--reward {given}"):
        return Model(given, device)


class RowAnswer(Reward):
    name = digest = ANSWER

    def __init__(self) -> None:
        library()

    def check(self, problems: Sequence[Problem]) -> None:
        if not any(problem.answer for problem in problems):
            lack = f"--reward {ANSWER} needs each row's own answer, and none here has one"
            raise InputError(f"{problems[0].place}: {lack}. Name it with --label.")

    def __call__(self, call: Call) -> list[bool | None]:
        pairs = zip(call.answers, call.problems, strict=True)
        return [is_right(answer.text, problem.answer) if problem.answer else None for answer, problem in pairs]


class Function(Reward):
    def __init__(self, given: Any) -> None:
        self._function, self.digest = load_function(given, "--reward"), source_digest(given, "--reward")
        bare = getattr(self._function, "func", self._function)
        self.name = getattr(bare, "__name__", type(bare).__name__).strip("<>")
        self._parameters = inspect.signature(self._function).parameters.values()
        self._columns: dict[str, None] = {}  # Of all rows that it has checked.
        self._loop: asyncio.AbstractEventLoop | None = None

    def check(self, problems: Sequence[Problem]) -> None:
        self._columns |= dict.fromkeys(name for name in column_names(problems) if name != "prompt")
        known = dict.fromkeys([*_OF_EVERY_CALL[:3], *self._columns])
        for one in self._parameters:
            is_required = one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            if is_required and one.name not in (*known, *_OF_EVERY_CALL):
                raise InputError(
                    f'{problems[0].place}: the reward {self.name} takes "{one.name}", and no column has that name. '
                    f"It can take {listing(known)}."
                )

    def __call__(self, call: Call) -> Any:
        problems, answers = call.problems, call.answers
        given: dict[str, Any] = {name: [problem.columns.get(name) for problem in problems] for name in self._columns}
        given["prompts"] = [problem.prompt for problem in problems]
        given["completions"] = [
            answer.text if isinstance(problem.prompt, str) else [{"role": ASSISTANT, "content": answer.text}]
            for problem, answer in zip(problems, answers, strict=True)
        ]
        given["completion_ids"] = [answer.ids for answer in answers]
        given = copy.deepcopy(given)  # The function may change what it gets.
        given |= {"trainer_state": call.state, "log_extra": call.log_extra, "log_metric": call.log_metric}
        if not any(one.kind is one.VAR_KEYWORD for one in self._parameters):
            given = {one.name: given[one.name] for one in self._parameters if one.name in given}
        if not inspect.isawaitable(result := self._function(**given)):
            return result
        # One loop for all calls, since a client may be bound to it. In a thread, since a notebook runs a loop already.
        self._loop = self._loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, result).result()


class Model(Reward):
    def __init__(self, given: str, device: torch.device) -> None:
        pretrained = Pretrained(given)
        trained = trained_for(pretrained)
        if trained is None or trained.task not in (REWARD_MODEL.name, *REWARD_MODEL.head.keeps):
            raise InputError("this is no reward model, which has one output. Train one with --task reward.")
        task = task_for(Schema(REWARD_MODEL.name))
        assert task.encoder
        self._encoder = task.encoder.given(task.encoder.fitted(pretrained, trained.max_length), pretrained.tokenizer)
        self._model = pretrained.load_trained(task.head, narrow=True).to(device)
        pretrained.ensure_padding_token(self._model, task.head)
        folder = Path(pretrained.name)
        self.name = folder.resolve().parent.name if folder.name in ("model", "adapter") else folder.name
        self.digest = weights_digest(pretrained.name)
        self._runner: Runner | None = None
        self._has_cut = False

    def __call__(self, call: Call) -> list[float]:
        pairs = zip(call.problems, call.answers, strict=True)
        chats = (problem.conversation.then(Message(ASSISTANT, answer.text)) for problem, answer in pairs)
        store, truncated, _ = self._encoder([Record((), details={"answer": chat}) for chat in chats])
        examples = list(store)
        if truncated and not self._has_cut:
            self._has_cut, length = True, self._encoder.schema.max_length
            warn(f"the reward model {self.name} reads only {length} tokens, and some chats are longer than that.")
        if self._runner is None:
            self._runner = choose_runner(self._model, examples[:3], self._model.device).install()
        with self._runner.inferring():
            parts = (examples[start : start + _CHATS_AT_ONCE] for start in range(0, len(examples), _CHATS_AT_ONCE))
            return torch.cat([self._runner(part).logits[:, 0] for part in parts]).tolist()
