"""The models and tokenised rows of the speed benchmark."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from truestep.core.examples import Record, Schema
from truestep.data.settings import DataSettings
from truestep.data.splits import load_splits
from truestep.tasks.table import readers, task_for

IGNORED = -100
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = dict.fromkeys(("causal", "chat", "prompt"), "AutoModelForCausalLM") | {"masked": "AutoModelForMaskedLM"}


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    data: str
    batch_size: int
    peers: tuple[str, ...] = ("trainer",)
    lora_rank: int | None = None
    # For a model so large that the tools run one after another: the peers' micro-batch.
    peers_micro_batch: int | None = None
    updates: int = 4  # In each of its rounds, and to warm up.
    bf16: bool = False
    shape: dict | None = None  # Of a model with random weights, which takes no more than `model`'s tokenizer.

    def load_model(self):
        torch.manual_seed(0)
        auto = getattr(transformers, HEADS.get(self.data, "AutoModelForSequenceClassification"))
        if self.shape:
            return auto.from_config(transformers.AutoConfig.for_model(**self.shape), dtype=torch.float32)
        return auto.from_pretrained(self.model, dtype=torch.float32)

    def rows(self):
        """Dicts of `input_ids` and `labels`, which every tool gets alike."""
        rng = np.random.default_rng(0)
        if self.data in ("masked", "causal"):
            ids = self._corpus()
            blocks = np.reshape(ids[: len(ids) // 128 * 128], (-1, 128))
            hidden = rng.random(blocks.shape) < (0.15 if self.data == "masked" else 0)
            labels = np.where(hidden, blocks, IGNORED) if self.data == "masked" else blocks
            pairs = zip(np.where(hidden, 103, blocks).tolist(), labels.tolist(), strict=True)  # 103 is BERT's [MASK].
        elif self.data == "prompt":  # One system prompt, and 100 tokens of which the second half is the answer.
            ids = self._corpus()
            own = np.reshape(ids[400:][: 2**8 * 100], (-1, 100)).tolist()
            pairs = ((ids[:400] + text, [IGNORED] * 450 + text[50:]) for text in own)
        else:
            pairs = self._chats() if self.data == "chat" else self._glue()
        return [{"input_ids": ids, "labels": labels} for ids, labels in pairs]

    def _tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def _corpus(self):
        text = data_folder().joinpath("wikitext2", "wiki.valid.raw").read_text(encoding="utf-8")
        return self._tokenizer()(text, verbose=False)["input_ids"]

    def _glue(self):
        folder = data_folder() / "glue" / {"mrpc": "MRPC", "sst2": "SST-2"}[self.data]
        records = load_splits(DataSettings(glue=self.data, data=folder), readers(), seed=0).train
        for example in task_for(Schema("classification", max_length=128), self._tokenizer()).encoder(records).examples:
            yield example.sequences[0].ids.tolist(), int(example.target)

    def _chats(self):
        lines = map(json.loads, data_folder().joinpath("gsm8k", "test.jsonl").read_text(encoding="utf-8").splitlines())
        records = [Record((line["question"], line["answer"]), ("user", "assistant")) for line in lines]
        for example in task_for(Schema("chat", max_length=512), self._tokenizer()).encoder(records).examples:
            ids, _, read = example.sequences[0]
            ids = np.append(ids[: read[-1] + 1], example.target[-1])
            labels = np.full(len(ids), IGNORED)
            labels[read + 1] = example.target
            yield ids.tolist(), labels.tolist()


def data_folder():
    if "TRUESTEP_DATA" not in os.environ:
        raise SystemExit("Set TRUESTEP_DATA to the folder with the public data. See docs/performance.md.")
    return Path(os.environ["TRUESTEP_DATA"])


def pad(rows):
    """To the longest row of the batch, as transformers' collators do."""

    def padded(values, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(value) for value in values], True, fill)

    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": padded(ids, 0),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": padded(labels, IGNORED) if isinstance(labels[0], list) else torch.tensor(labels),
    }


DEBERTA = {  # As microsoft/deberta-v3-base.
    "model_type": "deberta-v2",
    "vocab_size": 128100,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "pooler_hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
QWEN = {  # Qwen3.5-0.8B at half its width and depth, with SmolLM2's vocabulary.
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
ON_CPU = {
    "mrpc": Workload("DistilBERT, MRPC, batch 32", DISTILBERT, "mrpc", 32, ("grouped", "trainer")),
    "sst2": Workload("DistilBERT, SST-2, batch 32", DISTILBERT, "sst2", 32, ("grouped", "trainer")),
    "xlmr": Workload("XLM-R base, SST-2, batch 32", "FacebookAI/xlm-roberta-base", "sst2", 32, ("trainer", "grouped")),
    "deberta": Workload("DeBERTa-v3, MRPC, batch 32", DISTILBERT, "mrpc", 32, ("trainer", "grouped"), shape=DEBERTA),
    "qwen": Workload("a small Qwen3.5, GSM8K, batch 8", SMOL, "chat", 8, ("trl", "trainer"), shape=QWEN),
    "masked": Workload("DistilBERT, masked LM, 16 x 128", DISTILBERT, "masked", 16),
    "causal": Workload("distilgpt2, causal LM, 16 x 128", "distilbert/distilgpt2", "causal", 16),
    "chat": Workload("SmolLM2-135M, LoRA, GSM8K, batch 8", SMOL, "chat", 8, ("trl",), 8),
    "bf16": Workload("SmolLM2-135M, LoRA, GSM8K, batch 8, in bf16", SMOL, "chat", 8, ("trl",), 8, bf16=True),
    "prompt": Workload(
        "SmolLM2-135M, LoRA, 16 x (400 shared + 100)", SMOL, "prompt", 16, ("unshared", "trainer"), 8, 2, 1
    ),
}
