"""Today's architectures, found from the model alone, against stock transformers on the whole batch."""

import json
import re
from pathlib import Path

import families
import plain
import pytest
import tiny
import torch
import transformers
from parallel.layouts import LAYOUTS
from safetensors.torch import load_file

import truestep
from truestep.models import vocabulary
from truestep.models.packed import interface
from truestep.models.packed.band import Pattern

NEW_PACKED = """mistral gemma2 gemma3_text phi3 olmo2 granite smollm3 gpt_neox mixtral qwen3_moe gpt_oss gemma cohere2
starcoder2 stablelm phi olmoe deepseek_v3 albert camembert"""
PACKED = NEW_PACKED.split()
OTHER_MIXERS = [
    "qwen3_5_text",
    "qwen3_next",
    "nemotron_h",
    "lfm2",
    "mamba",
    "mamba2",
    "jamba",
    "recurrent_gemma",
    "deberta-v2",
    "mpnet",
    "bloom",
    "doge",
    "gpt_neo",
    "zamba2",
    "deepseek_v32",
    "opt",
    "qwen2_moe",
    "gemma4",
    "gemma3n_text",
]
PARTICULAR = {"recurrent_gemma": {"logits_soft_cap": 1.5}}


@pytest.mark.sample(
    "mistral",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "mixtral",
    "gpt_oss",
    "deepseek_v3",
    "albert",
    "deberta-v2",
    "lfm2",
    "recurrent_gemma",
    "qwen3_5_text",
    "opt",
    "gemma4",
)
@pytest.mark.parametrize("kind", [*PACKED, *OTHER_MIXERS])
def test_one_update_of_sequences_longer_than_the_window(kind):
    execution, error, notes = families.compare(families.model(kind, **PARTICULAR.get(kind, {})), families.rows())
    assert (execution, error < 1e-4) == ("packed", True), notes
    assert "Taking the stock loss" not in notes


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "albert", "bloom", "mpnet"])
def test_a_classifier_s_pooling_is_found(kind):
    model = families.model(kind, transformers.AutoModelForSequenceClassification)
    assert families.compare(model, families.rows(labels=lambda ids: ids[0] % 2))[:2] == (
        "packed",
        pytest.approx(0, abs=1e-4),
    )


def test_the_source_lists_none_of_them():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(truestep.__file__).parent.rglob("*.py"))
    assert not [kind for kind in PACKED[:11] if re.search(f"[\"' ]{kind}[\"' ]", source)]


@pytest.mark.parametrize("kind", ["mistral", "modernbert"])
def test_the_comparison_notices_an_ignored_window_that_is_longer_than_its_probe(kind, monkeypatch):
    monkeypatch.setattr(interface, "Pattern", lambda causal, window, softcap: Pattern(causal, None, softcap))
    window = {"sliding_window": 16} if kind == "mistral" else {"local_attention": 32}
    execution, error, _ = families.compare(families.model(kind, **window), families.rows())
    assert (execution, error < 1e-4) == ("packed", True)  # With the model's own masks.


def test_an_attention_option_that_is_not_honoured_is_left_to_the_stock_attention(monkeypatch):
    monkeypatch.setattr(interface, "_HONOURED", tuple(set(interface._HONOURED) - {"s_aux"}))
    monkeypatch.setattr(interface, "attend", None)
    assert families.compare(families.model("gpt_oss"), families.rows())[:2] == ("packed", pytest.approx(0, abs=1e-4))


def test_a_deep_model_is_compared_on_one_block_of_each_kind():
    model, ran = families.model("gemma2", num_hidden_layers=16), set()
    for place, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, place=place: ran.add(place))
    truestep.Trainer(model, families.rows(), device="cpu")
    assert ran == {0, 1, 14, 15}


BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def balanced_update(kind, **hardware):
    model = families.model(kind, **BALANCED)
    settings = plain.SGD | {"steps": 1, "micro_batch_size": 2, "device": "cpu"} | hardware
    trainer = truestep.Trainer(model, families.rows(7), **settings)
    trainer.train()
    return plain.snapshot(trainer.engine.whole_model()), trainer.history


@pytest.mark.sample("mixtral-hardware1", "qwen3_moe-hardware4")
@pytest.mark.parametrize(
    ("kind", "hardware"),
    [
        ("mixtral", {}),
        ("mixtral", {"micro_batch_size": 7, "no_packing": True}),
        ("qwen3_moe", {"gradient_checkpointing": True}),
        ("mixtral", LAYOUTS["ddp"]),
        ("qwen3_moe", LAYOUTS["fsdp"]),
    ],
)
def test_the_balance_loss_is_the_whole_batch_s(kind, hardware, pool):
    model = families.model(kind, **BALANCED)
    expected, loss = families.stock_update(model, families.rows(7))
    weights, (line,) = (
        pool.run(2, balanced_update, kind, **hardware)[0]
        if "processes" in hardware
        else balanced_update(kind, **hardware)
    )
    assert plain.update_error(plain.snapshot(model), weights, expected) < 1e-4
    assert (line["loss"], line["loss_task"] + line["loss_balance"]) == pytest.approx((loss, loss), rel=1e-5)


def capped_update(**hardware):
    trainer = truestep.Trainer(
        families.model("gemma2"), families.rows(), steps=1, device="cpu", **plain.SGD, **hardware
    )
    trainer.train()
    return plain.snapshot(trainer.engine.whole_model())


@pytest.mark.sample("1f1b")
@pytest.mark.parametrize("layout", ["fsdp", "deepspeed3", "1f1b"])
def test_capped_logits_take_the_chunked_loss_on_a_sharded_model(pool, layout):
    model = families.model("gemma2")
    weights = pool.run(2, capped_update, **LAYOUTS[layout])[0]
    assert plain.update_error(plain.snapshot(model), weights, families.stock_update(model, families.rows())[0]) < 1e-4


@pytest.mark.sample("deberta-v2-changes1")
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mpnet", {}),
        ("deberta-v2", {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}),
        ("albert", {}),
    ],
)
def test_dropout_does_not_depend_on_the_split(kind, changes, capsys):
    def train(**settings):
        model = families.model(kind, transformers.AutoModelForSequenceClassification, **changes)
        start, data = plain.snapshot(model), families.rows(8, lambda ids: ids[0] % 2)
        truestep.Trainer(model, data, steps=2, device="cpu", **plain.SGD | {"lr": 0.05}, **settings).train()
        return start, plain.snapshot(model)

    start, whole = train(dropout=0.1)
    assert (
        plain.update_error(start, train(dropout=0.1, micro_batch_size=3, gradient_checkpointing=True)[1], whole) < 1e-4
    )
    assert plain.update_error(start, train(dropout=0)[1], whole) > 0.01
    assert "cannot be keyed" not in capsys.readouterr().err


@pytest.mark.parametrize("no_packing", [False, True])
def test_randomness_that_has_no_key_is_pointed_out_and_recomputed_alike(no_packing, capsys):
    def train(**settings):
        model = families.model("mixtral", router_jitter_noise=0.3)
        start = plain.snapshot(model)
        truestep.Trainer(model, families.rows(), steps=1, no_packing=no_packing, **plain.SGD, **settings).train()
        return start, plain.snapshot(model)

    start, expected = train(device="cpu")
    assert "cannot be keyed" in capsys.readouterr().err
    assert plain.update_error(start, train(device="cpu", offload="on")[1], expected) < 1e-5


def with_a_tower(kind):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= (
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        if kind == "qwen3_5"
        else {"image_size": 16, "patch_size": 4}
    )
    text = {"gemma3": "gemma3_text", "mistral3": "mistral", "qwen3_5": "qwen3_5_text"}[kind]
    text = families.config(text, vocab_size=len(tiny.VOCABULARY)).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.sample("gemma3-packed")
@pytest.mark.parametrize(("kind", "execution"), [("gemma3", "packed"), ("mistral3", "packed"), ("qwen3_5", "packed")])
def test_a_model_with_a_tower_trains_its_text_part_and_is_saved_whole(kind, execution, tmp_path):
    model = with_a_tower(kind)
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer("gpt2").save_pretrained(tmp_path / "base")
    chats = [{"prompt": row["text"], "response": "red cat"} for row in plain.rows(4)]
    result = truestep.finetune(
        model=tmp_path / "base", train=chats, holdout=0, steps=1, out=tmp_path / "run", **plain.SGD
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "base", result.model))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert (before.keys(), result.details["execution"]) == (after.keys(), execution)
    assert changed and not [name for name in changed if re.search("visual|vision|projector", name)]
    assert json.loads((result.model / "config.json").read_text())["architectures"] == [type(model).__name__]
    predictor = truestep.load(result.model)
    predictor.max_new_tokens = 2
    assert isinstance(predictor.predict("red"), str)


@pytest.mark.sample("mixtral-False-targets0", "llama-True")
@pytest.mark.parametrize(
    ("kind", "tied", "targets", "trained"),
    [
        ("mixtral", False, (), "q_proj k_proj v_proj o_proj"),
        ("mixtral", False, ("q_proj", "experts"), "q_proj gate_up_proj down_proj"),
        ("llama", False, ("q_proj", "embed_tokens", "lm_head"), "q_proj embed_tokens lm_head"),
        ("llama", True, ("q_proj", "lm_head"), "q_proj embed_tokens"),
    ],
)
def test_lora_trains_what_its_targets_name_and_peft_opens_it(kind, tied, targets, trained, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    model, base = (families.model(kind, tie_word_embeddings=tied) for _ in range(2))
    start = plain.snapshot(model)
    settings = {"lora_rank": 2, "lora_targets": targets, "steps": 2, "out": tmp_path, "device": "cpu"}
    truestep.Trainer(model, families.rows(), **plain.SGD, **settings).train()
    changed = (name for name, weight in plain.snapshot(model).items() if not torch.equal(weight, start[name]))
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in changed} == set(trained.split())
    assert ("leaves the experts" in capsys.readouterr().err) == (kind == "mixtral" and not targets)

    ids = torch.tensor([families.rows()[0]["input_ids"]])
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, model(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


def test_a_head_that_adds_to_its_logits_takes_the_stock_loss_even_where_it_adds_zero():
    _, error, notes = families.compare(families.model("esm"), families.rows())
    assert (error < 1e-4, "Taking the stock loss" in notes) == (True, True)


def test_a_cap_that_the_config_does_not_name_is_noticed_while_the_logits_are_small(monkeypatch):
    monkeypatch.setattr(vocabulary, "_SOFTCAP_NAMES", ())
    model = families.model("gemma2", final_logit_softcapping=30.0, initializer_range=0.02)
    _, error, notes = families.compare(model, families.rows())
    assert (error < 1e-4, "Taking the stock loss" in notes) == (True, True)
