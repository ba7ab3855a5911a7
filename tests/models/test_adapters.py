"""LoRA in half precision, where an adapter's share may be far below what the output's type can resolve."""

import peft
import pytest
import torch

from truestep.models import quantized
from truestep.models.call import calling
from truestep.models.packed.adapters import adapted


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("held_as", ["fp32", "fp16", "4 bits"])
def test_a_young_adapter_is_not_rounded_away(held_as, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256))
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"]), model)
    layer, rows = model[0], torch.randn(2048, 256).bfloat16().float()
    base, down, up = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if held_as == "fp16":
        base.weight.data = base.weight.data.half()
    elif held_as == "4 bits":
        quantized._pack(base, *quantized._library().quantize_4bit(base.weight.detach(), quant_type="nf4"))
    model.to(device)

    def output():
        with calling(None), torch.autocast(device, torch.bfloat16):
            return adapted(layer, None, rows.to(device)).float().cpu()

    before = output().detach()
    up.data.normal_(std=1e-4)  # A few of AdamW's steps, and a thirtieth of bf16's resolution.
    share = (rows @ down.cpu().T @ up.cpu().T).detach()
    after = output()
    assert (((after - before) * share).sum() / share.square().sum()).item() == pytest.approx(1, abs=0.1)
    errors = torch.randn_like(after)
    found, expected = torch.autograd.grad(after, up, errors)[0].cpu(), errors.T @ rows @ down.detach().cpu().T
    assert (found - expected).norm() < 0.01 * expected.norm()
