"""Rotary embeddings whose frequencies follow the length: each sequence gets those that it would get alone."""

import copy

import families
import numpy as np
import plain
import pytest

import truestep

FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
ROPES = {
    "longrope": {"rope_type": "longrope", "original_max_position_embeddings": 12, "factor": 4.0, **FACTORS},
    "dynamic": {"rope_type": "dynamic", "factor": 8.0},
}


@pytest.mark.sample("longrope-packed", "dynamic-padded")
@pytest.mark.parametrize("no_packing", [False, True], ids=["packed", "padded"])
@pytest.mark.parametrize("rope", ROPES)
def test_the_update_is_that_of_each_sequence_alone(rope, no_packing):
    longest = {"longrope": 48, "dynamic": 12}[rope]
    model = families.model(
        "llama", rope_parameters=ROPES[rope] | {"rope_theta": 100.0}, max_position_embeddings=longest
    )
    rng = np.random.default_rng(0)
    texts = [[7, 8, 9, 10, 11, *rng.integers(5, 100, length - 5).tolist()] for length in (6, 12, 13, 30, 19)]
    data, start = [{"input_ids": ids, "labels": ids} for ids in texts], plain.snapshot(model)
    shares = np.array([len(ids) - 1 for ids in texts]) / sum(len(ids) - 1 for ids in texts)
    alone = [families.stock_update(model, [row])[0] for row in data]
    expected = {name: sum(share * one[name] for share, one in zip(shares, alone, strict=True)) for name in start}
    for micro_batch_size in (5, 2):
        ours, settings = copy.deepcopy(model), plain.SGD | {"steps": 1, "no_packing": no_packing}
        result = truestep.Trainer(ours, data, micro_batch_size=micro_batch_size, **settings).train()
        assert result.details["execution"] == ("padded" if no_packing else "packed")
        assert plain.update_error(start, plain.snapshot(ours), expected) < 1e-4
