"""An adapter works wherever a model does, and peft opens each of ours."""

import json

import case_models
import peft
import plain
import pytest
import tiny
import torch
import transformers
from case_models import CASES
from safetensors.torch import load_file

import truestep

CAUSAL, IDS = transformers.AutoModelForCausalLM, torch.arange(5, 25)[None]
DPO = {"train": CASES / "pairs.jsonl", "holdout": 0, "steps": 1, **plain.SGD, "lr": 0.05}


def pefts(folder, base, auto=CAUSAL, task_type="CAUSAL_LM", changes=None, **options):
    """Save a random adapter without a tokenizer, and return the model that it makes."""
    torch.manual_seed(1)
    options = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "task_type": task_type} | options
    model = peft.get_peft_model(auto.from_pretrained(base, **changes or {}), peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 5}},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        {"trainable_token_indices": [7, 9]},
    ],
    ids=["plain", "scaled", "whole", "rows"],
)
def test_dpo_follows_pefts_adapter_and_peft_opens_the_result(options, tmp_path):
    base = case_models.chat(tmp_path / "base")
    expected = logits(pefts(tmp_path / "adapter", base, **options))
    start = truestep.finetune(model=tmp_path / "adapter", out=tmp_path / "start", **DPO | {"steps": 0})
    torch.testing.assert_close(logits(CAUSAL.from_pretrained(start.model)), expected, atol=1e-5, rtol=0)

    ours = truestep.finetune(model=tmp_path / "adapter", lora_rank=2, out=tmp_path / "ours", **DPO)
    merged = truestep.finetune(model=start.model, lora_rank=2, out=tmp_path / "merged", **DPO)
    assert plain.log(ours.out)[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    assert plain.update_error(*map(plain.weights, (start.out, ours.out, merged.out))) < 1e-4
    trained = logits(CAUSAL.from_pretrained(ours.model))
    for opened in (peft.AutoPeftModelForCausalLM.from_pretrained, lambda folder: truestep.load(folder).model):
        torch.testing.assert_close(logits(opened(ours.out / "adapter")), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["lm_head", "embed_tokens"]}], ids=str)
def test_predict_and_export_take_pefts_adapter(options, tmp_path, command):
    expected = logits(pefts(tmp_path / "adapter", case_models.chat(tmp_path / "base"), **options))
    torch.testing.assert_close(logits(truestep.load(tmp_path / "adapter").model), expected, atol=1e-5, rtol=0)
    assert command("export", tmp_path / "adapter", "--format", "dense", "--out", tmp_path / "dense")[0] == 0
    torch.testing.assert_close(logits(CAUSAL.from_pretrained(tmp_path / "dense")), expected, atol=1e-5, rtol=0)
    if options:
        with pytest.raises(truestep.InputError, match="Merge it first"):
            truestep.finetune(model=tmp_path / "adapter", lora_rank=2, out=tmp_path / "run", **DPO)


def test_pefts_classifier_keeps_its_head_and_an_adapter_serves_another(saved_model, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = pefts(tmp_path / "adapter", saved_model(), auto, "SEQ_CLS", {"num_labels": 3}, target_modules=["query"])
    assert truestep.load(tmp_path / "adapter").labels == ["0", "1", "2"]
    torch.testing.assert_close(logits(truestep.load(tmp_path / "adapter").model), logits(model))
    rows = [{"query": plain.rows()[at]["text"], "positive": plain.rows()[at + 9]["text"]} for at in range(4)]
    result = truestep.finetune(model=tmp_path / "adapter", train=rows, holdout=0, steps=0, out=tmp_path / "run")
    name = "encoder.layer.0.attention.self.query.weight"
    torch.testing.assert_close(plain.weights(result.out)[name], model.merge_and_unload().bert.get_parameter(name))


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_dpo_follows_our_own_adapter_also_in_four_bits(quantize, tmp_path, command):
    base = case_models.chat(tmp_path / "base", hidden_size=64, intermediate_size=64, initializer_range=0.05)
    how = {"lora_rank": 4, "quantize": quantize, "no_merge": True}
    truestep.finetune(model=base, out=tmp_path / "first", **how, **DPO | {"train": CASES / "messages.jsonl"})
    first = logits(truestep.load(tmp_path / "first").model)
    for steps in (0, 1):
        more = how | DPO | {"steps": steps, "lora_rank": 2, "no_merge": not steps}
        result = truestep.finetune(model=tmp_path / "first" / "adapter", out=tmp_path / f"second{steps}", **more)
        found = logits(truestep.load(result.out / "adapter").model)
        torch.testing.assert_close(
            found, logits(CAUSAL.from_pretrained(result.model)) if steps else first, atol=1e-4, rtol=0
        )
    scores = json.loads(command("evaluate", result.out, CASES / "pairs.jsonl", "--json")[1])["metrics"]
    assert scores["loss"] < 0.6931


@pytest.mark.parametrize(("tied", "method"), [(True, None), (False, "r3f")])
def test_the_rows_of_added_tokens_train_beside_adapters(tied, method, tmp_path):
    base = case_models.chat(tmp_path / "base", ["<tip>", "</tip>", "<idle>"], tie_word_embeddings=tied)
    how = {"holdout": 0, "steps": 3, "lora_rank": 2, "lr": 1e-2, "method": method}
    result = truestep.finetune(model=base, train=CASES / "added-tokens.jsonl", out=tmp_path / "run", **how)
    before, after = load_file(f"{base}/model.safetensors"), plain.weights(result.out)
    for name in ["model.embed_tokens.weight"] + ["lm_head.weight"] * (not tied):
        moved = (after[name] != before[name]).any(1).nonzero()[:, 0].tolist()
        assert moved == [len(before[name]) - 3, len(before[name]) - 2]
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "adapter")
    torch.testing.assert_close(logits(opened), logits(CAUSAL.from_pretrained(result.model)), atol=1e-4, rtol=0)


def test_an_encoder_decoders_added_tokens_train_beside_adapters(tmp_path):
    base, auto = case_models.t5(tmp_path / "base", ["<crop>", "<month>"]), transformers.AutoModelForSeq2SeqLM
    how = {"train": CASES / "marked-targets.csv", "holdout": 0, "steps": 1, **plain.SGD}
    whole = truestep.finetune(model=base, out=tmp_path / "whole", **how)
    result = truestep.finetune(model=base, lora_rank=2, out=tmp_path / "run", **how)
    start = load_file(f"{base}/model.safetensors")["shared.weight"]
    expected = torch.cat([start[:-2], plain.weights(whole.out)["shared.weight"][-2:]])
    torch.testing.assert_close(plain.weights(result.out)["shared.weight"], expected)
    models = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(result.out / "adapter"), auto.from_pretrained(result.model)
    ids = torch.arange(len(start) - 6, len(start))[None]
    torch.testing.assert_close(*(one(input_ids=ids, decoder_input_ids=ids).logits for one in models), atol=1e-4, rtol=0)


def test_learnt_rows_stay_frozen():
    from truestep.models.unlearnt import _neighbours

    torch.manual_seed(0)
    table = torch.randn(50, 1, 512).add(torch.randn(50, 20, 512)).flatten(0, 1)  # Learnt rows have kin.
    table = torch.cat([table, table.mean(0, keepdim=True), 1.4 * torch.randn(1, 512)])
    assert torch.stack(_neighbours(table, [3, 1000, 1001])).any(0).tolist() == [False, True, True]


def test_peft_opens_an_adapter_for_questions(saved_model, tmp_path):
    rows = [{"question": "where", "context": "the cat is lost", "answers": [{"text": "lost", "answer_start": 11}]}] * 2
    result = truestep.finetune(model=saved_model(), train=rows, holdout=0, steps=2, lora_rank=2, out=tmp_path / "run")
    inputs = tiny.tokenizer()("where", "the cat is lost", return_tensors="pt")
    opened = peft.AutoPeftModel.from_pretrained(result.out / "adapter")
    merged = transformers.AutoModelForQuestionAnswering.from_pretrained(result.model)
    torch.testing.assert_close(opened(**inputs).start_logits, merged(**inputs).start_logits)


def llava(folder):
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny.config("llama"), image_token_index=4)
    return case_models.save(folder, transformers.LlavaForConditionalGeneration(config), tiny.tokenizer("llama"))


def test_a_processors_template_and_files_travel_and_peft_opens_the_adapter(tmp_path):
    base, template = tmp_path / "base", "{% for m in messages %}{{ m.role }} : {{ m.content }} [SEP]{% endfor %}"
    llava(base)
    files = {"chat_template.json": json.dumps({"chat_template": template}), "spiece.model": "pieces"}
    files["preprocessor_config.json"] = '{"image_processor_type": "CLIPImageProcessor"}'
    for name, content in files.items():
        (base / name).write_text(content)
    rows = [{"prompt": "the cat", "completion": "red"}] * 2
    result = truestep.finetune(model=base, train=rows, holdout=0, steps=2, lora_rank=2, out=tmp_path / "run")
    assert transformers.AutoTokenizer.from_pretrained(result.model).chat_template == template
    assert {name: (result.model / name).read_text() for name in files} == files
    merged = transformers.AutoModelForImageTextToText.from_pretrained(result.model)
    torch.testing.assert_close(logits(peft.AutoPeftModel.from_pretrained(result.out / "adapter")), logits(merged))

    (tmp_path / "own.jinja").write_text(template + " ")
    truestep.finetune(
        model=base, train=rows, holdout=0, steps=0, chat_template=tmp_path / "own.jinja", out=tmp_path / "own"
    )
    assert not (tmp_path / "own" / "model" / "chat_template.json").exists()
