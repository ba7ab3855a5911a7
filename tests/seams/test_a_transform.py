"""A model transform has a place in the order, and keeps names and roles. This one factorizes the word embeddings."""

import families
import pytest
import tiny
import torch
import transformers
from torch import nn

import truestep
from truestep.core.messages import Note
from truestep.models.transforms import Stage, Transform, origins, transform

TABLE, QUERY = "model.embed_tokens", "model.layers.0.self_attn.q_proj"


def factorize_table(model):
    u, s, v = torch.linalg.svd(model.get_input_embeddings().weight.detach(), full_matrices=False)
    narrow, widening = nn.Embedding.from_pretrained(u[:, :8] * s[:8], freeze=False), nn.Linear(8, 16)
    widening.weight.data, widening.bias.data = v[:8].T.contiguous(), torch.zeros(16)
    model.set_input_embeddings(nn.Sequential(narrow, widening))
    return [Note("The embeddings have rank 8.")]


NARROW_TABLE = Transform(Stage.FACTORS, factorize_table)


def test_its_parameters_keep_their_names_and_roles_under_a_later_transform():
    model, order = tiny.model("llama", transformers.AutoModelForCausalLM), []
    early = Transform(Stage.WINDOW, lambda model: order.append(type(model.get_input_embeddings())))
    assert transform(model, NARROW_TABLE, early) == [Note("The embeddings have rank 8.")] and order == [nn.Embedding]
    trainer = truestep.Trainer(model, families.rows(), lora_rank=2, steps=2, device="cpu")

    found = origins(model)
    assert found[f"{TABLE}.0.weight"] == found[f"{TABLE}.1.weight"] == (f"{TABLE}.weight", "embedding")
    assert (
        found[f"{QUERY}.base_layer.weight"] == found[f"{QUERY}.lora_A.default.weight"] == (f"{QUERY}.weight", "matrix")
    )
    assert (found[f"{TABLE}.1.bias"].role, found["lm_head.weight"].role) == ("vector", "output")
    with pytest.raises(ValueError, match="FACTORS stage cannot follow ADAPTERS"):
        transform(model, NARROW_TABLE)
    before = model.get_parameter(f"{QUERY}.base_layer.weight").clone()
    trainer.train()
    assert not torch.equal(model.get_parameter(f"{QUERY}.weight"), before)
