"""Small tokenizers of each family, trained on the spot, for tests of where tokens begin and end."""

import functools
import random
import re

import tiny
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

KINDS = ["byte-level", "grouped-digits", "unsplit", "unigram", "wordpiece"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def text(seed, words, separators=(" ", " ", " ", "  ", "\n", ", ", ".\n\n")):
    rng = random.Random(seed)
    vocabulary = [*tiny.WORDS, "naïve", "東京", "🙂", "1234567", "it's", "[INST]", "User:", "Assistant:", "</think>"]
    return "".join(rng.choice(vocabulary) + rng.choice(separators) for _ in range(words))


@functools.cache
def _trained(kind):
    if kind == "unigram":
        core, trainer = (
            Tokenizer(models.Unigram()),
            trainers.UnigramTrainer(vocab_size=120, special_tokens=SPECIAL, unk_token="<unk>", show_progress=False),
        )
        core.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        alphabet = (
            list(tiny.CHARACTERS + tiny.CHARACTERS.upper())
            if kind == "unsplit"
            else pre_tokenizers.ByteLevel.alphabet()
        )
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if kind == "grouped-digits":
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated"), core.pre_tokenizer]
        )
    if kind == "unsplit":  # As Llama 2's: trained on words, but run on the whole text at once.
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.train_from_iterator(re.split("(\n+)", text(0, 2000)), trainer)
    if kind == "unsplit":
        core.pre_tokenizer = None
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return core.to_str()


def tokenizer(kind="byte-level", template=None):
    if kind == "wordpiece":
        return tiny.tokenizer("gpt2")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(kind)),
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nbe good<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Trims, has no generation prompt, and refuses turns that do not alternate.
INST = (
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in turns %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %}{{ bos_token }}[INST] "
    "{% if loop.first and messages[0].role == 'system' %}<<SYS>>{{ messages[0].content }}<</SYS>> {% endif %}"
    "{{ m.content | trim }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
# Drops the reasoning of every answer but the last.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
