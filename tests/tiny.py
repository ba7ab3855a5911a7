"""Tiny models built from a config, and a tokenizer for them, so that no test downloads anything."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_WORDS = """the a my is was not very and please card refund parcel late broken invoice charged twice money back
where when lost good bad great awful film story yes no red green blue cat dog user assistant system"""
WORDS = _WORDS.split()
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
PIECES = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS, *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]
VOCABULARY = {piece: index for index, piece in enumerate(dict.fromkeys(PIECES))}

ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "electra", "modernbert"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3"]
_PARTICULAR = {
    "distilbert": {"hidden_dim": 32},
    "electra": {"embedding_size": 8},
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "llama": {"num_key_value_heads": 1},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 8},
}


def tokenizer(kind="bert"):
    """A WordPiece tokenizer. Decoders get no special tokens around a text, and [SEP] as their end token."""
    core = Tokenizer(models.WordPiece(VOCABULARY, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]"}
    if kind in DECODERS:
        special["eos_token"] = "[SEP]"
    else:
        special |= {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
        core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    inputs = ["input_ids", *(["token_type_ids"] if kind in ("bert", "electra") else []), "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=inputs, model_max_length=64, **special
    )


def config(kind="bert", **changes):
    shape = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 66,
        "initializer_range": 0.2,
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(kind, **(shape | _PARTICULAR.get(kind, {}) | changes))


def model(kind="bert", auto=transformers.AutoModelForSequenceClassification, seed=0, **changes):
    torch.manual_seed(seed)
    return auto.from_config(config(kind, **changes))


def save(folder, kind="bert", auto=transformers.AutoModel, **changes):
    """Write a model and its tokenizer to `folder`, as a hub would serve them, and return the path as text."""
    model(kind, auto, **changes).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return str(folder)
