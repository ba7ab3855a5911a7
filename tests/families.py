"""Any text architecture of transformers, built tiny from its config, and one update of it against the stock one."""

import copy
import io
from contextlib import redirect_stderr
from typing import NamedTuple

import numpy as np
import plain
import torch
import transformers

import truestep
from truestep.models.dropout import dropout_rate, rate_names

VOCABULARY, WINDOW, LONGEST = 120, 5, 21
# Each is set where a config has that name.
_SMALL = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("hidden_size", "embedding_size", "pooler_hidden_size", "word_embed_proj_dim", "emb_dim"), 32),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "linear_num_value_heads", "linear_num_key_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim", "v_head_dim"), 8),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "pad_token_id", "pad_index"), 1),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "mask_token_id", "eos_token_id", "sep_token_id"), 2),
    **dict.fromkeys(("bos_token_id", "cls_token_id"), 0),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), WINDOW),
    **dict.fromkeys(("mamba_chunk_size", "chunk_size", "mamba_d_state", "state_size", "ssm_state_size"), 8),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "mamba_d_head", "mamba_head_dim"), 8),
    **dict.fromkeys(("mamba_n_groups", "n_groups", "n_shared_experts"), 1),
    "mamba_d_ssm": 64,
    "index_n_heads": 32,  # With few, many keys score 0, and the padding breaks the ties.
    "rotary_dim": 4,
    "local_attention": 2 * WINDOW,
    "use_sliding_window": True,
    "max_window_layers": 2,
    "sliding_window_pattern": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    **dict.fromkeys(("vocab_size_per_layer_input", "unpadded_vocab_size", "entity_vocab_size"), VOCABULARY),
    **dict.fromkeys(("shape_vocab_size", "pronunciation_vocab_size"), VOCABULARY),
    **dict.fromkeys(("hidden_size_per_layer_input", "laurel_rank", "adapter_rank", "entity_emb_size"), 8),
    **dict.fromkeys(("linear_head_dim", "swa_head_dim", "index_head_dim", "mamba_dt_rank", "time_step_rank"), 8),
    **dict.fromkeys(("linear_num_heads", "swa_num_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("swa_num_key_value_heads", "num_experts_per_token", "depth", "attn_layer_period"), 2),
    **dict.fromkeys(("num_expert_group", "attn_layer_offset"), 1),
    **dict.fromkeys(("shared_experts_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("out_hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
    **dict.fromkeys(("sliding_window_size", "index_topk"), WINDOW),
    # Low enough to bite.
    "attn_logit_softcapping": 1.0,
    "final_logit_softcapping": 1.5,
    "logits_scaling": 2.0,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 2}
_SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_SHARED_BLOCK = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4}
# What the usual names leave out, and the kinds of layer that a family has and its default config lacks.
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "granitemoehybrid": _HYBRID,
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "mamba2": {"num_heads": 8},
    "neomme": {"head_dim": 16},
    "rwkv": {"use_cache": False},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK,
    "zamba2": _SHARED_BLOCK,
    "zaya": {"num_experts_per_tok": 1},
}


def config(kind, **changes):
    own = _tiny(transformers.AutoConfig.for_model(kind))
    if "layer_types" in own and (depth := changes.get("num_hidden_layers")):
        own["layer_types"] = (own["layer_types"] * depth)[-depth:]
    return transformers.AutoConfig.for_model(kind, **own | changes)


def _tiny(usual):
    """Return the arguments that make a config tiny, with those of its towers."""
    names = {usual.attribute_map.get(name, name): value for name, value in _SMALL.items()}
    own = {name: value for name, value in names.items() if name in vars(usual) or name == "sliding_window_pattern"}
    own |= dict.fromkeys(rate_names(usual), 0.0)
    if "kv_lora_rank" in own:  # Latent attention has a key for each head.
        own["num_key_value_heads"] = 4
    if len(kinds := [*dict.fromkeys(vars(usual).get("layer_types") or ())]) > 1:
        own["layer_types"] = (kinds * 4)[-4:]
    for name in usual.sub_configs:
        if (part := getattr(usual, name)) is not None and part.model_type:
            own[name] = {"model_type": part.model_type, **_tiny(part)}
    return own | _OWN.get(usual.model_type, {})


def auto_class(kind):
    is_masked = transformers.CONFIG_MAPPING[kind] in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM


def model(kind, auto=None, **changes):
    torch.manual_seed(0)
    return (auto or auto_class(kind)).from_config(config(kind, **changes), attn_implementation="eager")


def rows(count=5, labels=lambda ids: ids):
    rng = np.random.default_rng(0)
    texts = [rng.integers(5, VOCABULARY, length).tolist() for length in [LONGEST, *rng.integers(4, LONGEST, count - 1)]]
    return [{"input_ids": ids, "labels": labels(ids)} for ids in texts]


def stock_update(network, data, lr=0.5, alone=False):
    """On the whole batch, padded, or on each row `alone`, weighted by its targets."""

    def padded(lists, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(values) for values in lists], True, fill)

    def loss_of(rows):
        ids, labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
        return network(
            input_ids=padded(ids, 1),
            attention_mask=padded([[1] * len(one) for one in ids], 0),
            labels=padded(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels),
        ).loss

    network, sizes = copy.deepcopy(network).eval(), [np.size(row["labels"]) for row in data]
    weighted = (loss_of([row]) * size / sum(sizes) for row, size in zip(data, sizes, strict=True))
    loss = sum(weighted) if alone else loss_of(data)
    return plain.sgd_step(network, loss, lr), loss.item()


class Outcome(NamedTuple):
    execution: str
    error: float
    notes: str


def compare(network, data, **settings):
    start, stock = plain.snapshot(network), copy.deepcopy(network)
    with redirect_stderr(io.StringIO()) as notes, dropout_rate(network, 0.0):
        settings = plain.SGD | {"steps": 1, "micro_batch_size": 2, "device": "cpu"} | settings
        result = truestep.Trainer(network, data, **settings).train()
    expected, _ = stock_update(stock, data, alone="one length at a time" in notes.getvalue())
    error = plain.update_error(start, plain.snapshot(network), expected)
    return Outcome(result.details["execution"], error, notes.getvalue())
