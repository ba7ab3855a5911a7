"""One epoch of training with each tool, as its documentation would have it. `after_update` follows each update."""

import logging
import sys
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader
from workloads import pad

from truestep.core.examples import Example, Tokens

# accelerate imports DeepSpeed wherever it is installed, which would count against the peers' memory.
sys.modules["deepspeed"] = None


@dataclass(frozen=True)
class Training:
    """Unless told otherwise, all tools use AdamW at 5e-5 and clip the norm at 1."""

    batch_size: int
    device: str = "cpu"
    micro_batch_size: int | None = None
    optimizer: str = "adamw"
    lr: float = 5e-5
    clip: float = 1.0
    lora_rank: int | None = None
    compile: str = "auto"
    no_packing: bool = False
    epochs: int = 1
    bf16: bool = False
    used_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))  # In the whole training file.

    @property
    def micro(self):
        return self.micro_batch_size or self.batch_size

    def make_optimizer(self, model):
        return (torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.SGD)(
            model.parameters(), self.lr, weight_decay=0
        )


def truestep(model, rows, training, after_update):
    import truestep
    from truestep.core.settings import OWNS_PROCESS
    from truestep.runs.log import MetricsLog

    OWNS_PROCESS.set(True)  # As under the command, which tunes the allocator.
    trainer = truestep.Trainer(
        model,
        rows,
        collate_fn=pad,
        epochs=training.epochs,
        batch_size=training.batch_size,
        micro_batch_size=training.micro_batch_size,
        device=training.device,
        precision="bf16" if training.bf16 else "fp32",
        optimizer=training.optimizer,
        lr=training.lr,
        weight_decay=0,
        warmup=0,
        lora_rank=training.lora_rank,
        compile=training.compile,
        no_packing=training.no_packing,
        **({"clip_limit": training.clip} if training.clip else {"clip": "none"}),
    )

    def follow(*_):
        if trainer.engine.steps == 1:
            trainer.engine.updater.embeddings.shorten([Example(0, (Tokens(training.used_ids),), None)])
        after_update()

    # In the log's place, since a run with a callback of the caller's restores the whole model for each call.
    with mock.patch.object(MetricsLog, "on_update", follow):
        trainer.train()


def truestep_compiled(model, rows, training, after_update):
    truestep(model, rows, replace(training, compile="on"), after_update)


def truestep_padded(model, rows, training, after_update):
    truestep(model, rows, replace(training, no_packing=True), after_update)


def truestep_unshared(model, rows, training, after_update):
    with mock.patch("truestep.models.packed.prefixes.LEAST_SAVING", 1):
        truestep(model, rows, training, after_update)


def truestep_with_lora(model, rows, training, after_update):
    truestep(model, rows, replace(training, lora_rank=8), after_update)


def with_adapters(model, training):
    if not (rank := training.lora_rank):
        return model
    import peft

    # Those that truestep adapts. "all-linear" would take a mixture's experts too.
    layers = [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear) and name != "lm_head"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=layers)
    return peft.get_peft_model(model, config)


def trainer_arguments(training):
    return {
        "num_train_epochs": training.epochs,
        "per_device_train_batch_size": training.micro,
        "gradient_accumulation_steps": training.batch_size // training.micro,
        "use_cpu": training.device == "cpu",
        "bf16": training.bf16,
        "learning_rate": training.lr,
        "max_grad_norm": training.clip,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **({"optim": "sgd"} if training.optimizer == "sgd" else {}),
    }


def trainer(model, rows, training, after_update):
    import transformers

    class Follow(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_update()

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **trainer_arguments(training))
        model = with_adapters(model, training)
        fitter = InOrder(model, arguments, data_collator=pad, train_dataset=rows, callbacks=[Follow()])
        fitter.remove_callback(transformers.PrinterCallback)
        fitter.train()


def trl(model, rows, training, after_update):
    """Without checkpointing, and with Liger's kernels and no padding where those are installed."""
    import datasets
    import transformers
    import trl

    class Follow(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_update()

    if is_padding_free := bool(find_spec("flash_attn")):
        model.set_attn_implementation("flash_attention_2")
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            **trainer_arguments(training),
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            max_length=None,
            padding_free=is_padding_free,
            use_liger_kernel=bool(find_spec("liger_kernel")),
        )
        tokenizer = transformers.BertTokenizer({"[PAD]": 0, "[UNK]": 1}, eos_token="[UNK]")  # The rows are ids already.
        adapted, data = with_adapters(model, training), datasets.Dataset.from_list(rows)
        trl.SFTTrainer(adapted, config, train_dataset=data, processing_class=tokenizer, callbacks=[Follow()]).train()


def lightning(model, rows, training, after_update):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            after_update()

        def configure_optimizers(self):
            return training.make_optimizer(self)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    lightning.Trainer(
        accelerator=training.device,
        precision="bf16-mixed" if training.bf16 else 32,
        max_epochs=1,
        accumulate_grad_batches=training.batch_size // training.micro,
        gradient_clip_val=training.clip,
        barebones=True,
    ).fit(Module(), DataLoader(rows, training.micro, collate_fn=pad))


def loop(model, rows, training, after_update):
    optimizer = training.make_optimizer(model.to(training.device).train())
    for start in range(0, len(rows), training.batch_size):
        micro_batches = DataLoader(rows[start : start + training.batch_size], training.micro, collate_fn=pad)
        for batch in micro_batches:
            with torch.autocast(training.device, torch.bfloat16, enabled=training.bf16):
                loss = model(**{name: value.to(training.device) for name, value in batch.items()}).loss
            (loss / len(micro_batches)).backward()
        if training.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip)
        optimizer.step()
        optimizer.zero_grad()
        after_update()


OURS = ("truestep", "compiled", "unshared", "padded", "lora")
TOOLS = {
    "truestep": ("truestep", truestep),
    "compiled": ("truestep, --compile on", truestep_compiled),
    "unshared": ("truestep, no shared prefixes", truestep_unshared),
    "lora": ("truestep, LoRA of rank 8", truestep_with_lora),
    "trainer": ("Trainer", trainer),
    "grouped": ("Trainer, grouped by length", trainer),
    "trl": ("TRL", trl),
    "padded": ("truestep, --no-packing", truestep_padded),
    "lightning": ("Lightning", lightning),
    "loop": ("plain PyTorch loop", loop),
}
