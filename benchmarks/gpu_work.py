"""The GPU benchmark's models, built from configs, its made-up rows, and each tool's way to train on them."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import numpy as np
import tools
import torch
import transformers
from workloads import IGNORED, pad

import truestep
from truestep.core.weights import mark_as_stored
from truestep.engine.step import Updater
from truestep.models import frozen
from truestep.models.architectures import find_blocks
from truestep.models.quantized import quantize

BATCH_SIZE, EPOCHS = 32, 25  # For each GPU. The epochs are never all taken, but the defaults see them.
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SMALL = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LARGE = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
EXPERTS = {  # Four blocks of Qwen3-30B-A3B.
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@dataclass(frozen=True)
class Work:
    title: str
    shape: dict
    settings: dict = field(default_factory=dict)
    peers_micro_batch: int = 8
    updates: int = 1  # In an epoch.
    ranks: int = 1
    in_4_bits: bool = False

    @property
    def is_chat(self):
        return self.shape["model_type"] != "distilbert"

    def model(self, dtype, device="cuda"):
        auto = transformers.AutoModelForCausalLM if self.is_chat else transformers.AutoModelForSequenceClassification
        torch.manual_seed(0)
        with torch.device(device):
            return auto.from_config(transformers.AutoConfig.for_model(**self.shape), dtype=dtype)

    def rows(self):
        """Chats of 200 to 2,000 tokens whose second half is the answer, or texts as long as MRPC's."""
        rng, count = np.random.default_rng(0), BATCH_SIZE * self.updates * self.ranks
        lengths = rng.integers(200, 2001, count) if self.is_chat else rng.normal(53, 13.5, count).clip(19, 103)
        texts = [rng.integers(1000, 30000, int(length)).tolist() for length in lengths]
        answers = ([IGNORED] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in texts)
        labels = answers if self.is_chat else (len(ids) % 2 for ids in texts)
        return [{"input_ids": ids, "labels": label} for ids, label in zip(texts, labels, strict=True)]

    def operations(self, lengths=None):
        """Count what an epoch needs: 6 operations for each weight and token, or 4 where frozen, and attention's."""
        model, lengths = (
            self.model(torch.float32, "meta"),
            np.array(lengths or [len(row["input_ids"]) for row in self.rows()]),
        )
        config, blocks = model.config, find_blocks(model)
        weights = [weight for block in blocks for weight in block.parameters() if weight.ndim > 1]
        met = sum(one.numel() if one.ndim == 2 else one[0].numel() * config.num_experts_per_tok for one in weights)
        head = config.vocab_size * config.hidden_size * (lengths - lengths // 2).sum() if self.is_chat else 0
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        attention = 12 * len(blocks) * config.num_attention_heads * width * (lengths**2).sum() / (1 + self.is_chat)
        return float((4 if "lora_rank" in self.settings else 6) * (met * lengths.sum() + head) + attention)


def ours(work, after_update, **settings):
    """The model is held as the command would hold one whose files are in bf16."""
    model = work.model(torch.bfloat16, f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    mark_as_stored(model.parameters())
    if work.in_4_bits:
        quantize(model)
    with mock.patch.object(frozen, "_fault", return_value=None):  # That check would run the model on the CPU.
        frozen.keep_narrow(model)
    start = Updater.start

    def followed(updater, *arguments):
        result = start(updater, *arguments)
        after_update()
        return result

    settings |= {"batch_size": BATCH_SIZE * work.ranks, "epochs": EPOCHS, **work.settings}
    with mock.patch.object(Updater, "start", followed):  # A callback would make the host wait for each update.
        truestep.Trainer(model, work.rows(), collate_fn=pad, **settings).train()


def peer(train, work, after_update):
    """Its rows come grouped by length, which is its quickest order, and a frozen model is in bf16."""
    rank = work.settings.get("lora_rank")
    rows = sorted(work.rows(), key=lambda row: -len(row["input_ids"]))
    training = tools.Training(BATCH_SIZE, "cuda", work.peers_micro_batch, lora_rank=rank, epochs=EPOCHS, bf16=True)
    train(work.model(torch.bfloat16 if rank else torch.float32), rows, training, after_update)


LORA = {"lora_rank": 16}
WORK = {
    "distilbert": Work("DistilBERT, batch 32", {"model_type": "distilbert"}, peers_micro_batch=32, updates=30),
    "1b": Work("1B, all weights", SMALL),
    "1b-lora": (lora := Work("1B, LoRA", SMALL, LORA)),
    "8b-lora": Work("8B, LoRA", LARGE, LORA, peers_micro_batch=1),
    "moe-lora": Work("experts, LoRA", EXPERTS, LORA),
    "1b-qlora": replace(lora, title="1B, QLoRA", in_4_bits=True),
    "8b-fsdp": Work("8B under FSDP, one of 8 ranks", LARGE, {"strategy": "fsdp", "processes": 8}, ranks=8),
}
TOOLS = {
    "truestep": ours,
    "compiled": partial(ours, compile="on"),
    "trainer": partial(peer, tools.trainer),
    "trl": partial(peer, tools.trl),
}
