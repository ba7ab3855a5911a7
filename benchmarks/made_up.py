"""A small BERT and a labelled file for it, made on the spot."""

import random

import torch
import transformers

WORDS = [f"w{number}" for number in range(995)]


def write_model(folder, width):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **shape)).save_pretrained(folder)
    return str(folder)


def write_rows(path, count):
    rng = random.Random(0)
    texts = (rng.choices(WORDS, k=rng.randint(4, 24)) for _ in range(count))
    path.write_text("text,label\n" + "".join(f"{' '.join(words)},{'ab'[words[0] < 'w5']}\n" for words in texts))
    return str(path)
