"""Tiny random models whose tokenizers can spell the files in cases/."""

import string
from pathlib import Path

import tiny
import tiny_text
import torch
import transformers

CASES = Path(__file__).with_name("cases")
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LETTERS = string.ascii_letters + string.digits + "äöüßÄÖÜ.,:;?!-'▁"
_BART = {"d_model": 32, "max_position_embeddings": 256, "dropout": 0, "encoder_layerdrop": 0, "decoder_layerdrop": 0}
_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
_BART |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDE.items()}


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def chat(folder, added=(), **changes):
    tokenizer = tiny_text.tokenizer(template=TEMPLATE)
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "tie_word_embeddings": True}
    model = tiny.model("llama", transformers.AutoModelForCausalLM, **shape | {"eos_token_id": 4} | changes)
    if added:
        tokenizer.add_special_tokens({"extra_special_tokens": list(added)})
        model.resize_token_embeddings(len(tokenizer))
    return save(folder, model, tokenizer)


def t5(folder, added=()):
    tokenizer = transformers.T5Tokenizer(
        vocab=[(one, -1.0) for one in ["<pad>", "</s>", "<unk>", *LETTERS]], extra_ids=0
    )
    tokenizer.add_special_tokens({"extra_special_tokens": list(added)})
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **shape)
    torch.manual_seed(0)
    return save(folder, transformers.T5ForConditionalGeneration(config), tokenizer)


def translator(folder, kind="nllb", forced=None, **languages):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *LETTERS]
    if kind == "nllb":
        tokenizer = transformers.NllbTokenizer(vocab={one: at for at, one in enumerate(pieces)}, merges=[], **languages)
    else:
        make = transformers.MBart50Tokenizer if kind == "mbart50" else transformers.MBartTokenizer
        tokenizer = make(vocab=[(one, -1.0) for one in pieces], **languages)
        tokenizer.add_special_tokens({"extra_special_tokens": ["en_XX", "de_DE", "fr_XX"]})
        tokenizer.src_lang = "en_XX"
    start = {"decoder_start_token_id": None if kind == "mbart" else 2}
    family = "m2m_100" if kind == "nllb" else "mbart"
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **_BART, **start)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.generation_config.forced_bos_token_id = forced and tokenizer.convert_tokens_to_ids(forced)
    return save(folder, model, tokenizer)


def chinese(folder):
    text = "".join((CASES / name).read_text(encoding="utf-8") for name in ("zh-train.jsonl", "zh-eval.jsonl"))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(one for one in set(text) if not one.isascii())]
    tokenizer = transformers.BertTokenizer(vocab={one: at for at, one in enumerate(pieces)}, model_max_length=64)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.02}
    return save(folder, tiny.model("bert", transformers.AutoModel, vocab_size=len(pieces), **shape), tokenizer)
