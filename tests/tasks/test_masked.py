import numpy as np
import pytest
import tiny

from truestep.core.examples import Example, Tokens
from truestep.tasks.masked import MaskedLoss

TOKENIZER, MASK = tiny.tokenizer(), 4  # All the special tokens come before the mask.


def masked(ids, row=0, seed=0, step=0, rate=0.15):
    task = MaskedLoss(rate, tokenizer=TOKENIZER)
    example = task.prepare(Example(row, (Tokens(np.array(ids)),), None), seed, step)
    return example.sequences[0].ids, example.sequences[0].read, example.target


@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_the_shares_are_berts_and_special_tokens_take_no_part(rate):
    original = np.random.default_rng(0).integers(0, len(TOKENIZER), 200_000)
    ids, read, target = masked(original, rate=rate)
    assert np.array_equal(target, original[read])
    assert np.array_equal(np.delete(ids, read), np.delete(original, read))
    assert target.min() > MASK
    assert ids[read].min() == MASK
    assert len(read) / (original > MASK).sum() == pytest.approx(rate, abs=0.004)
    assert (ids[read] == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (ids[read] == target).mean() == pytest.approx(0.1, abs=0.01)


def test_a_sequence_has_a_target_unless_all_of_it_is_special():
    assert all(masked([0, 9, 2], step=step)[1].tolist() == [1] for step in range(50))
    assert masked([0, 3, 2])[1].tolist() == []


def test_masks_follow_seed_step_and_row_and_are_fixed_for_evaluation():
    def read(**key):
        return tuple(masked([*range(5, 105)] * 2, **key)[1])

    assert read() == read()
    assert len({read(), read(seed=1), read(step=1), read(row=1), read(step=None), read(step=None, row=1)}) == 6
    assert read(step=None) == read(step=None, seed=1, rate=0.5)
