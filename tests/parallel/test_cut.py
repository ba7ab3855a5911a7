"""A model's stages, run one after the other in this process."""

import copy

import families
import pytest
import torch

import truestep
from truestep.models.architectures import find_blocks
from truestep.parallel.strategies.cut import Cut, Handover

IDS = torch.arange(5, 26).view(3, 7)


def through_stages(model, stages):
    passed = None
    for stage in range(stages):
        own = copy.deepcopy(model)
        cut = Cut(own, find_blocks(own), stages)
        cut.keep_only([stage], torch.device("cpu"))
        try:
            with cut.stand_ins(), cut.only(stage, passed, None):
                passed = own(IDS, use_cache=False).logits
        except Handover as handover:
            passed = handover.activations
    return passed


@pytest.mark.parametrize("kind", ["llama", "bloom", "falcon", "gptj", "mpt"])
def test_a_deep_model_s_stages_give_its_output_whether_its_blocks_return_a_tensor_or_a_tuple(kind):
    model = families.model(kind, num_hidden_layers=9).eval()
    torch.testing.assert_close(through_stages(model, 3), model(IDS, use_cache=False).logits)


@pytest.mark.parametrize("kind", ["deberta", "deberta-v2"])
def test_a_model_that_takes_several_values_from_a_block_is_refused(kind):
    with pytest.raises(truestep.InputError, match="takes several from each block"):
        through_stages(families.model(kind).eval(), 2)


def test_a_model_that_checkpoints_by_itself_is_refused():
    (model := families.model("llama")).gradient_checkpointing_enable()
    with pytest.raises(truestep.InputError, match="own checkpointing"):
        Cut(model, find_blocks(model), 2)
