"""Each job's settings: the groups that it reads, under one flat set of names."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from truestep.core.errors import InputError
from truestep.core.settings import Settings, flag, setting
from truestep.data.corpus.settings import CorpusSettings
from truestep.data.settings import DataSettings, FoldSettings
from truestep.jobs.saved_settings import merged
from truestep.lowrank.settings import CompressionSettings
from truestep.models.settings import LoraSettings, ModelSettings, StorageSettings
from truestep.tasks.settings import RewardSettings, TaskSettings
from truestep.tasks.table import TaskColumns, sampling_task
from truestep.training.settings import TaskRunSettings


class JobSettings(StorageSettings, ModelSettings, TaskRunSettings):
    job: ClassVar[str]

    def check(self) -> None:
        if self.quantize and (self.tensor_parallel > 1 or self.strategy == "deepspeed"):
            other = "DeepSpeed" if self.strategy == "deepspeed" else "--tensor-parallel"
            raise InputError(f"{other} cannot split 4-bit weights. Use --strategy fsdp or --pipeline-stages.")

    @classmethod
    def gather(cls, given: dict[str, Any], config: str | Path | None = None) -> Self:
        """Lay `given` over the settings in a YAML file. A resume that names no model takes the run's own file."""
        if config is None and given.get("resume") and given.get("out") and not given.get("model"):
            saved = Path(given["out"], "config.yaml").expanduser()
            config = saved if saved.is_file() else None
        return cls.parse(given if config is None else merged(cls, given, config))

    @property
    def conversion(self) -> str | None:
        """The kind of attention that the job gives the model, if it converts that."""
        return None

    def folder(self, task: str) -> str:
        return self.out or self.default_out(task)

    def default_out(self, task: str) -> str:
        model = Path(self.model).resolve() if Path(self.model).is_dir() else Path(self.model)
        parts = (
            model.parent.name if model.name == "model" else model.name,
            getattr(self, "glue", None) or task,
            None if self.job == "finetune" else self.job,
            self.conversion,
            self.method,
            self.lora_rank and "lora",
            f"seed{self.seed}",
        )
        return str(Path("runs", re.sub(r"[^\w.-]+", "-", "-".join(str(part) for part in parts if part))))


class HeadSettings(Settings, title="model"):
    head_init: Literal["auto", "probe", "random"] = setting(
        "auto", "Whether a new head starts fitted to the frozen model. auto does so where there are few rows."
    )
    pooling: Literal["auto", "stock", "mean"] = setting(
        "auto", "What the head reads of a text. auto takes the mean of its tokens for a probe of single texts."
    )


class PictureSettings(Settings, title="model"):
    train_vision: bool = setting(False, "For chats with pictures: train the vision tower too, or adapters on it.")
    max_image_size: int | None = setting(
        None, "For chats with pictures: scale each down to this longer side. It is saved with the model.", at_least=16
    )


class SamplingSettings(RewardSettings, title="methods"):
    on_policy: bool = setting(False, "Follow the teacher on answers that the model samples itself.", needs=("teacher",))

    def check(self) -> None:
        given: Any = self
        if not sampling_task(given):
            return
        reasons = dict.fromkeys(("teacher_weight", "teacher_temperature", "teacher_hidden_weight"), "it has no labels")
        reasons |= {"dropout": "the model that trains has to be the one that sampled"} if given.dropout else {}
        reasons |= {"folds": "each fold would sample all over again", "method": "it has no labels"}
        reasons |= {"hard_negatives": "it has no passages"}
        reasons |= {"teacher": "the rewards judge its answers"} if self.reward else {}
        reasons |= dict.fromkeys(("pipeline_stages", "tensor_parallel"), "that cannot sample. Use --strategy fsdp")
        reasons |= {"strategy": "DeepSpeed cannot sample. Use --strategy fsdp"} if given.strategy == "deepspeed" else {}
        for name in (name for name in given.changed() if name in reasons):
            raise InputError(f"a run on sampled answers cannot have {flag(name)}: {reasons[name]}.")
        if self.reward and given.samples == 1:
            raise InputError("--samples must be 2 or more, since an answer is judged against its prompt's others.")


class MiningSettings(Settings, title="methods"):
    hard_negatives: int | None = setting(
        None,
        "For search: find so many wrong passages for each query with the starting model.",
        at_least=1,
        at_most=1000,
    )

    def check(self) -> None:
        given: Any = self
        if self.hard_negatives and given.folds:
            raise InputError("--folds would let a fold's passages into the others' --hard-negatives. Give --holdout.")


class FinetuneSettings(
    MiningSettings,
    SamplingSettings,
    TaskSettings,
    PictureSettings,
    HeadSettings,
    FoldSettings,
    TaskColumns,
    DataSettings,
    JobSettings,
):
    job = "finetune"

    epochs: float | None = setting(
        None, "Passes over the data: 3, or more for a small file, if neither this nor --steps is given.", at_least=0
    )
    batch_size: int | None = setting(  # type: ignore[assignment]  # The job fills it in before a run reads it.
        None, "Examples in one update, over all processes: 32, or fewer for a small file, if not given.", at_least=1
    )
    lr: float | None = setting(
        None,
        "The peak learning rate: if not given, 5e-5, or 2e-4 with LoRA, adapted to the task and the model.",
        at_least=0,
    )
    select: Literal["best", "last"] | None = setting(  # type: ignore[assignment]  # Likewise.
        None, "Which weights become the run's model: the best if not given, or the last where the hold-out cannot tell."
    )

    def is_open(self, name: str) -> bool:
        return getattr(self, name) in (None, "auto")


class VerifySettings(FinetuneSettings):
    job = "verify"


class PretrainSettings(CorpusSettings, JobSettings):
    job = "pretrain"


class CompressSettings(CompressionSettings, TaskColumns, DataSettings, JobSettings):
    job = "compress"
    refused = dict.fromkeys(
        (*LoraSettings.names(), "quantize", "no_merge"), "LoRA adapts frozen layers, and compress replaces them"
    )

    # Lower than for fine-tuning: a step in U or V reaches the weight multiplied by the singular values.
    lr: float = setting(3e-5, "The peak learning rate.", at_least=0)
    clip: Literal["norm", "value", "factorized", "none"] = setting("factorized", "How the gradient is clipped.")
    teacher: str | None = setting(None, "The teacher, if not --model.", metavar="MODEL", needs=("teacher_weight",))
    teacher_weight: float = setting(
        0.5, "The teacher's share of the loss; the labels get the rest. 0 for no teacher.", at_least=0, at_most=1
    )
    teacher_temperature: float = setting(2.0, "Softens both models' outputs.", above=0, needs=("teacher_weight",))
    teacher_hidden_weight: float | None = setting(
        None,
        "The weight of matching the teacher's hidden states: 30, or 0 for a language model or another teacher.",
        at_least=0,
        needs=("teacher_weight",),
    )

    def check(self) -> None:
        sampling_task(self)

    @property
    def conversion(self) -> str | None:
        return self.attention if self.kv_heads or self.attention_window else None

    def completed(self, **found: Any) -> Self:
        return super().completed(keep=self.kept, **found)


JOBS: dict[str, type[JobSettings]] = {kind.job: kind for kind in (FinetuneSettings, PretrainSettings, CompressSettings)}
