"""What is added to, or weighed in, a task's loss."""

import math
from typing import Literal

from truestep.core.errors import InputError
from truestep.core.settings import Settings, Source, setting


class MethodSettings(Settings, title="methods"):
    class_weights: tuple[str, ...] = setting(
        (), "Weigh the classes in the loss: balanced, or NAME=W for some of them.", metavar="WEIGHT"
    )
    method: Literal["rdrop", "r3f"] | None = setting(None, "Make two passes over each example agree.")
    rdrop_alpha: float = setting(1.0, "The weight of R-Drop's term.", at_least=0, needs=("method", "rdrop"))
    r3f_epsilon: float = setting(1e-5, "The bound of R3F's noise.", at_least=0, needs=("method", "r3f"))
    r3f_lambda: float = setting(1.0, "The weight of R3F's term.", at_least=0, needs=("method", "r3f"))
    ortho_weight: float = setting(0.0, "The weight of the penalty that keeps low-rank factors orthogonal.", at_least=0)
    teacher: str | None = setting(
        None, "A model to distil from, with the same tokenizer and labels; or an embedder's reranker.", metavar="MODEL"
    )
    teacher_weight: float = setting(
        0.5, "The teacher's share of the loss; the labels get the rest.", above=0, at_most=1, needs=("teacher",)
    )
    teacher_temperature: float = setting(2.0, "Softens both models' outputs.", above=0, needs=("teacher",))
    teacher_hidden_weight: float | None = setting(
        None, "The weight of a term that matches the teacher's hidden states.", at_least=0, needs=("teacher",)
    )


class TaskSettings(Settings, title="methods"):
    """Each belongs to the task that has it among its `defaults`."""

    dpo_beta: float | None = setting(
        None, "For preference: how firmly the model is held to the one it starts from; 0.1 if not given.", above=0
    )
    similarity_temperature: float | None = setting(
        None, "For embedding: what the loss divides similarities by; 0.05 for cosines, and else 1.", above=0
    )
    matryoshka: tuple[int, ...] | None = setting(
        None, "For embedding: also train and score so many leading dimensions, as in 256 128 64.", metavar="N"
    )
    samples: int | None = setting(
        None, "For grpo and on-policy: the answers to sample for each prompt; 8 and 1.", at_least=1, at_most=2**16
    )
    max_new_tokens: int | None = setting(None, "The most tokens in a sampled answer; 512 if not given.", at_least=1)
    temperature: float | None = setting(None, "At which answers are sampled; 1 if not given.", above=0, at_most=100)
    kl_weight: float | None = setting(None, "For grpo: the weight of the KL from the starting model; 0.", at_least=0)


class RewardSettings(Settings, title="methods"):
    reward: tuple[Source, ...] = setting(
        (), "What judges sampled answers: answer, FILE.py:FUNCTION or a reward model.", metavar="REWARD", code=True
    )
    reward_weights: tuple[float, ...] = setting((), "A weight for each reward in their sum; 1 if not given.")

    def check(self) -> None:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            counts = f"{len(self.reward)} and got {len(self.reward_weights)}"
            raise InputError(f"--reward-weights needs a number for each --reward: it needs {counts}.")
        if not all(map(math.isfinite, self.reward_weights)):
            raise InputError("--reward-weights must be finite.")
