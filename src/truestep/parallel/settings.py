"""Where an update runs. These settings change speed and memory, never the result."""

from typing import Literal

from truestep.core.errors import InputError
from truestep.core.settings import Settings, setting
from truestep.parallel.table import strategy_names


class HardwareSettings(Settings, title="hardware"):
    device: str = setting("auto", "cpu, cuda, cuda:N or mps. auto takes CUDA, else MPS, else the CPU.")
    micro_batch_size: int | None = setting(None, "Examples in one forward pass. Else set by their tokens.", at_least=1)
    gradient_checkpointing: bool = setting(False, "Recompute each block in the backward pass, to save memory.")
    offload: Literal["auto", "on", "off"] = setting(
        "auto", "Keep activations and the optimizer's state in host memory. auto does so where the GPU lacks room."
    )
    deterministic: bool = setting(False, "Use only kernels that give the same bits in every run.")
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "Compile the blocks and, on a GPU, record the update as CUDA graphs. auto does so where it pays."
    )
    processes: int | None = setting(
        None, "Processes to start here: replicas times stages times tensor parts.", at_least=1, at_most=1024
    )
    strategy: str | None = setting(None, "How processes share the work; ddp if not given.", choices=strategy_names)
    deepspeed_stage: Literal[1, 2, 3] = setting(2, "DeepSpeed's ZeRO stage.", needs=("strategy", "deepspeed"))
    pipeline_stages: int = setting(1, "Processes over which the model's blocks are spread.", at_least=1)
    pipeline_schedule: Literal["1f1b", "interleaved"] = setting("1f1b", "The order of a pipeline's passes.")
    tensor_parallel: int = setting(1, "Processes that share each block's heads and feed-forward width.", at_least=1)
    sync_batch_norm: bool = setting(False, "Let BatchNorm take its statistics over all processes. Needs GPUs.")
    process_timeout: float = setting(
        1800.0, "Seconds that a process waits for the others before the run fails.", at_least=1, at_most=10**6
    )

    @property
    def splits_weights(self) -> bool:
        """Whether each process holds only a part of the model."""
        by_deepspeed = self.strategy == "deepspeed" and self.deepspeed_stage == 3
        return self.strategy in ("fsdp", "zero2") or by_deepspeed or self.pipeline_stages * self.tensor_parallel > 1

    def check(self) -> None:
        if self.pipeline_stages == 1 and self.pipeline_schedule != "1f1b":
            raise InputError("--pipeline-schedule has no effect without --pipeline-stages 2 or more.")
