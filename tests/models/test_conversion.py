import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attention_models import WIDTH, copy_heads, six_heads, windowed_logits
from torch.utils.flop_counter import FlopCounterMode

from truestep.core.errors import InputError
from truestep.lowrank.calibration import Moments
from truestep.lowrank.heads import Heads, choose_groups
from truestep.models.conversion.heads import share_heads, shared_projections
from truestep.models.conversion.projections import key_freedom
from truestep.models.conversion.window import own_window, window_for
from truestep.models.packed import grouped
from truestep.models.packed.band import Pattern
from truestep.models.transforms import transform

IDS = torch.randint(5, 100, (3, 60), generator=torch.Generator().manual_seed(0))


def shared(model, count, calibration=IDS[:1, :20]):
    freedom = key_freedom(model, count)
    weights = shared_projections(model, count, freedom, [calibration], lambda model, ids: model(ids, labels=ids).loss)
    share_heads(model, count, weights)
    return model


def any_basis(is_key=False):
    return torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q * (0.5 + torch.rand(WIDTH))


def turned(is_key):
    """Llama's rotary positions pair coordinate i with i + WIDTH / 2."""
    a, b = torch.randn(2, WIDTH // 2).diag_embed()
    return torch.cat([torch.cat([a, -b], 1), torch.cat([b, a], 1)]) if is_key else any_basis()


def flipped(is_key):
    return torch.randn(WIDTH // 2).sign().repeat(2).diag() if is_key else any_basis()


def same_keys(is_key):
    return torch.eye(WIDTH) if is_key else any_basis()


@pytest.mark.parametrize(
    ("kind", "freedom", "change"),
    [
        *((kind, "any", any_basis) for kind in ("bert", "distilbert", "roberta")),
        *((kind, "rotations", turned) for kind in ("llama", "qwen2", "gemma2")),
        *((kind, "signs", flipped) for kind in ("qwen3", "gemma3_text")),
        ("cohere", "none", same_keys),
    ],
)
def test_shuffled_copies_of_heads_in_other_bases_convert_without_a_change(kind, freedom, change):
    model = copy_heads(six_heads(kind), [0, 1, 1, 0, 1, 0], change)
    expected, size = model(IDS).logits, model.num_parameters()
    assert key_freedom(model, 2) == freedom
    torch.testing.assert_close(shared(model, 2)(IDS).logits, expected, atol=1e-4, rtol=0)
    assert model.num_parameters() < size


def test_directions_that_the_calibration_misses_are_kept_too():
    model = copy_heads(six_heads("bert"), [0, 1, 1, 0, 1, 0], any_basis)
    expected = model(IDS).logits
    torch.testing.assert_close(shared(model, 2, IDS[:1, :2])(IDS).logits, expected, atol=2e-3, rtol=0)


def test_query_heads_move_with_the_key_that_they_shared_already():
    model = copy_heads(six_heads("llama", own=4, num_attention_heads=12), [0, 1, 1, 0], turned)
    expected = model(IDS).logits
    torch.testing.assert_close(shared(model, 2)(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "llama", "qwen3"])
def test_aligned_heads_stay_closer_to_the_model_than_their_mean(kind):
    model = six_heads(kind)
    pooled = copy.deepcopy(model)
    for name, weight in pooled.named_parameters():
        if name.rpartition(".")[0].endswith(("key", "value", "k_proj", "v_proj")):
            groups = weight.data.view(3, 2, -1)
            groups.copy_(groups.mean(1, keepdim=True))
    expected = model(IDS[2:]).logits
    ours, mean = ((one(IDS[2:]).logits - expected).norm() for one in (shared(model, 3, IDS[:2]), pooled))
    assert ours < 0.9 * mean


@pytest.mark.parametrize("freedom", ["any", "rotations"])
def test_the_reported_error_is_that_of_the_alignment(freedom):
    torch.manual_seed(0)
    rows, gradients = torch.randn(500, 12) @ torch.randn(12, 12), torch.randn(50_000, 12) * 0.01
    square = gradients.T @ gradients
    heads = Heads(rows.T, Moments(rows.T @ rows / 500 * square.trace(), square), 3, freedom)
    to_shared, from_shared = heads.align([0, 1, 2])
    by_head = rows.T.double().view(3, 4, -1)
    lost = by_head - from_shared @ (to_shared @ by_head).sum(0)
    assert heads.error([0, 1, 2]) == pytest.approx(lost.square().sum().item() / 500 * square[0, 0].item(), rel=0.03)


def test_no_exchange_of_two_heads_improves_the_groups():
    class Given:
        count = 8

        def __init__(self, seed):
            self.errors = np.random.default_rng(seed).random((8, 8))

        def error(self, pair):
            return self.errors[min(pair), max(pair)]

    for heads in map(Given, range(20)):
        order = np.ravel(choose_groups(heads, heads, 2))

        def total(order, heads=heads):
            return sum(heads.error(pair) for half in order.reshape(2, 4) for pair in itertools.combinations(half, 2))

        assert sorted(order) == list(range(8))
        for one, other in itertools.product(range(4), range(4, 8)):
            swapped = order.copy()
            swapped[[one, other]] = order[[other, one]]
            assert total(swapped) >= total(order) - 1e-9


@pytest.mark.parametrize(
    ("kind", "count", "reason"),
    [
        ("bert", 4, "does not divide the model's 6 key-value heads. Try one of 1, 2, 3, 6."),
        ("llama", 12, "Try one of 1, 2, 3, 6."),
        ("gpt2", 1, "a layer each .* It converts BERT"),
        ("olmo2", 1, "cannot run with fewer"),
        ("gpt_oss", 1, "cannot change their order"),  # Each head has a sink of its own.
    ],
)
def test_heads_that_cannot_be_shared_are_refused_with_the_choices(kind, count, reason):
    with pytest.raises(InputError, match=reason):
        key_freedom(six_heads(kind), count)


@pytest.mark.parametrize(
    ("kind", "changes", "is_stock"),
    [
        *((kind, {}, False) for kind in ("bert", "distilbert", "gpt2", "llama")),
        ("mistral", {"sliding_window": None}, True),
        ("qwen2", {"use_sliding_window": False}, True),
        ("gemma3_text", {"sliding_window": 64}, False),  # Its windowed layers have other positions than its full ones.
    ],
)
def test_a_window_is_a_mask_over_the_stock_model(kind, changes, is_stock):
    stock = six_heads(kind, **changes)
    model = copy.deepcopy(stock)
    transform(model, window_for(model, 4))
    assert (own_window(model) is None) == is_stock
    lengths = torch.tensor([60, 53, 9])
    found = model(IDS, attention_mask=(torch.arange(60) < lengths[:, None]).long()).logits
    for ids, logits, length in zip(IDS, found, lengths, strict=True):
        torch.testing.assert_close(logits[:length], windowed_logits(stock, ids[:length], 4), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["roberta", "modernbert", "gpt2", "llama", "qwen3", "gemma2", "gpt_oss"])
def test_a_window_as_long_as_the_input_changes_nothing_and_narrower_ones_stay(kind):
    model = six_heads(kind)
    expected = model(IDS).logits
    transform(model, window_for(model, IDS.shape[1]))
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_generating_with_a_window_reads_a_cache_that_it_bounds(kind):
    stock = six_heads(kind, eos_token_id=None)
    model = copy.deepcopy(stock)
    transform(model, window_for(model, 4))
    mask = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(IDS[:2, :9], attention_mask=mask, **options)
    for row, padding in enumerate((0, 3)):
        expected = windowed_logits(stock, output.sequences[row, padding:-1], 4)[-6:]
        torch.testing.assert_close(torch.stack(output.logits)[:, row], expected, atol=1e-4, rtol=0)
    assert output[-1].layers[0].keys.shape[2] < 4


def test_a_window_is_never_dropped_silently():
    with pytest.raises(InputError, match=r"mpnet .* It converts BERT"):
        window_for(six_heads("mpnet"), 4)
    model = six_heads("bert")
    transform(model, window_for(model, 4))
    model.set_attn_implementation("eager")
    with pytest.raises(InputError, match="would ignore this model's window"):
        model(IDS)


def attention(lengths, pattern, site=None, sinks=None, rate=0.0):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    keys = torch.randint(-(2**31), 2**31, (sum(lengths), 1), dtype=torch.int32) | 1
    grouped._length_groups.cache_clear()
    output = grouped.grouped_attention(
        *inputs, sinks, torch.tensor([0, *lengths]).cumsum(0), keys, site, pattern, 0.5, rate
    )
    return output, *torch.autograd.grad(output.square().sum(), inputs)


PATTERNS = [Pattern(True, 5), Pattern(False, 5), Pattern(False, 2, global_first=True), Pattern(False, 7, 1.5, True)]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("options", [{}, {"site": torch.tensor([7, 0, 1]), "rate": 0.3}, {"sinks": torch.arange(4.0)}])
def test_a_band_gives_the_outputs_gradients_and_dropout_of_the_mask(pattern, options, monkeypatch):
    lengths = [97, 1, 80, 64, 7, 90]
    banded = attention(lengths, pattern, **options)
    monkeypatch.setattr(grouped, "band_layout", lambda *_: None)
    torch.testing.assert_close(banded, attention(lengths, pattern, **options), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_work_grows_with_the_length_and_not_with_its_square(kind, monkeypatch):
    def plain(q, k, v, bias, dropout_p, scale):  # The counter does not see inside the CPU's fused kernel.
        return (q @ k.mT * scale + (0 if bias is None else bias)).softmax(-1) @ v

    model = six_heads(kind, max_position_embeddings=1024)
    transform(model, window_for(model, 8))
    monkeypatch.setattr(F, "scaled_dot_product_attention", plain)
    counts = []
    for length in (256, 1024):
        with FlopCounterMode(display=False) as counter:
            model.base_model(torch.full((1, length), 7))
        counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.bmm])
    assert counts[1] == 4 * counts[0]
