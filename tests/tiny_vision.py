"""Tiny models that see pictures, with their processors, and pictures to show them."""

import json
from pathlib import Path

import numpy as np
import tiny
import tiny_text
import torch
import transformers
from PIL import Image

SEEING = transformers.AutoModelForImageTextToText
FAMILIES = ["idefics3", "gemma3", "qwen2_vl", "llava"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_SQUARE = {"height": 16, "width": 16}


def picture(seed, size=None):
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(12, 40, 2).tolist()
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def _tokenizer(placeholder, **special):
    tokenizer = tiny_text.tokenizer(template=_TEMPLATE.replace("PICTURE", placeholder))
    tokenizer.add_special_tokens({"extra_special_tokens": list(special.values())}, replace_extra_special_tokens=False)
    tokenizer._set_model_specific_special_tokens(special)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _text(kind, tokenizer, **changes):
    shape = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 512,
        "num_key_value_heads": 1,
        "pad_token_id": None,
    }
    return tiny.config(kind, **shape | {"eos_token_id": 4} | changes).to_dict()


def idefics3():
    tiles = {f"row{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    tokenizer = _tokenizer("<image>", image_token="<image>", global_image_token="<global-img>", **tiles)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    parts = {"text_config": _text("llama", tokenizer), "vision_config": _TOWER}
    return transformers.Idefics3Config(**parts, image_token_id=processor.image_token_id, pad_token_id=0), processor


def gemma3():
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<start_of_image>", **special)
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size=_SQUARE), tokenizer, image_seq_length=4
    )
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5, "head_dim": 8}
    parts = {
        "text_config": _text("gemma3_text", tokenizer, **kinds),
        "vision_config": _TOWER | {"vision_use_head": False},
    }
    return transformers.Gemma3Config(
        **parts, mm_tokens_per_image=4, image_token_index=tokenizer.image_token_id
    ), processor


class Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    """Without the part for videos, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


def qwen2_vl():
    special = {"image_token": "<|image_pad|>", "start_token": "<|vision_start|>", "end_token": "<|vision_end|>"}
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **special)
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 1024}, patch_size=4)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}
    tower = {"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    parts = {"text_config": _text("qwen2_vl_text", tokenizer, rope_parameters=rope), "vision_config": tower}
    return transformers.Qwen2VLConfig(**parts, image_token_id=tokenizer.image_token_id), Qwen2VLProcessor(
        images, tokenizer
    )


def llava():
    tokenizer = _tokenizer("<image>\n", image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SQUARE)
    counting = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    parts = {"text_config": _text("llama", tokenizer), "vision_config": _TOWER | {"patch_size": 8}}
    config = transformers.LlavaConfig(**parts, image_token_index=tokenizer.image_token_id, image_seq_length=4)
    return config, transformers.LlavaProcessor(images, tokenizer, **counting)


def save(folder, family="idefics3", dtype=torch.float32):
    config, processor = globals()[family]()
    torch.manual_seed(0)
    model = SEEING.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # It starts at zero, which would hide the picture.
            weight.data.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return str(folder)


def processor_of(folder):
    is_qwen = json.loads(Path(folder, "config.json").read_text())["model_type"] == "qwen2_vl"
    return (Qwen2VLProcessor if is_qwen else transformers.AutoProcessor).from_pretrained(folder)


def classifier(folder, kind="vit", **changes):
    shape = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]} if kind == "resnet" else _TOWER
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **shape | changes)).save_pretrained(
        folder
    )
    transformers.ViTImageProcessorPil(size=_SQUARE).save_pretrained(folder)
    return str(folder)


def chats(folder):
    """Rows with none, one and two pictures. Some have the same words, and some the same picture."""
    for seed in range(5):
        picture(seed).save(folder / f"{seed}.png")
    asked = [("<image>what is this?", [0]), ("<image>what is this?", [1]), ("<image>what is this?", [2])]
    asked += [("no picture", []), ("this <image> and <image>?", [3, 0]), ("<image>and this?", [0]), ("so?<image>", [4])]
    rows = [
        {
            "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": f"a cat {at}"}],
            "images": [f"{seed}.png" for seed in seeds],
        }
        for at, (prompt, seeds) in enumerate(asked)
    ]
    return write(folder / "chats.jsonl", rows), rows


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def stock_prompt(processor, row, folder, answer=""):
    """The processor's inputs for a row's prompt, and for what follows that."""
    first, *rests = row["messages"][0]["content"].split("<image>")
    parts = [{"type": "text", "text": first}]
    parts += [part for text in rests for part in ({"type": "image"}, {"type": "text", "text": text})]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    images = [Image.open(folder / name) for name in row["images"]]
    return processor(
        text=[text + answer], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )


def stock_log_chances(model, processor, row, folder, answer):
    """Of each of the answer's tokens, and of the end of its turn."""
    inputs, start = stock_prompt(processor, row, folder, answer + "<|im_end|>"), stock_prompt(processor, row, folder)
    targets = inputs["input_ids"][0, start["input_ids"].shape[1] :]
    return model(**inputs).logits[0, -len(targets) - 1 : -1].log_softmax(-1)[range(len(targets)), targets]
