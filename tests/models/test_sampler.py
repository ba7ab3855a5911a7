"""The sampler draws from the model's own distribution, and an answer follows from its key alone."""

import numpy as np
import pytest
import sampled
import tiny
import torch
import transformers
from scipy.stats import chisquare

from truestep.models.sampling.choice import choose
from truestep.models.sampling.sampler import Decoding, Draw, Sampler

CPU = torch.device("cpu")
DRAWS = [Draw(tuple(range(5, 7 + key % 3 * 4)), key * 7919) for key in range(12)]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sampled.CAUSAL.from_pretrained(sampled.save(tmp_path_factory.mktemp("model")))


def fit(tokens, chances):
    """The p-value of the counts, with the rare tokens as one."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), (chances / chances.sum()).numpy() * len(tokens)
    rare = expected < 5
    pooled = ([*one[~rare], *[one[rare].sum()] * int(expected[rare].sum() > 0)] for one in (counts, expected))
    return chisquare(*pooled).pvalue


@pytest.mark.parametrize("temperature", [0.6, 1, 1.7])
def test_the_first_two_tokens_have_the_models_distribution(model, temperature):
    def chances(ids):
        return (model(torch.tensor([ids])).logits[0, -1].double() / temperature).softmax(-1)

    model.generation_config.update(top_k=2, top_p=0.1, do_sample=True)
    draws = [Draw((5, 6, 7), key) for key in np.random.default_rng(0).integers(2**63, size=8000).tolist()]
    samples = Sampler(model, CPU)(draws, Decoding(2, 64, (), temperature))
    first, second = np.array([sample.ids for sample in samples]).T
    usual = np.bincount(first).argmax()
    assert fit(first, chances([5, 6, 7])) > 0.001 and fit(second[first == usual], chances([5, 6, 7, usual])) > 0.001
    assert fit(first, chances([5, 6, 7]) ** 1.2) < 1e-6


def test_a_vocabulary_of_many_blocks_and_top_p():
    logits = 2 * torch.randn(1, 1500, generator=torch.Generator().manual_seed(0))
    chances, keys = logits[0].double().softmax(-1), torch.arange(20_000) * 2**40 + 1
    tokens, entropy = choose(logits.expand(len(keys), -1), keys, 3, 1)
    assert fit(tokens.numpy(), chances) > 0.001
    assert entropy[0].item() == pytest.approx(torch.special.entr(chances).sum().item(), rel=1e-5)
    is_kept = transformers.TopPLogitsWarper(0.7)(None, logits)[0].isfinite()
    tokens, _ = choose(logits.expand(len(keys), -1), keys, 3, 1, 0.7)
    assert is_kept[tokens].all() and fit(tokens.numpy(), chances * is_kept) > 0.001


def test_an_answer_is_the_same_in_any_group_and_without_a_cache(model):
    decoding, sampler, whole = Decoding(40, 45, [sampled.END]), Sampler(model, CPU), Sampler(model, CPU)
    whole.uses_cache = False
    together = [(sample.ids, sample.is_finished) for sample in sampler(DRAWS, decoding)]
    assert sampler.fault is None and len({len(ids) for ids, _ in together}) > 4
    assert [(one.ids, one.is_finished) for draw in DRAWS for one in sampler([draw], decoding)] == together
    assert [(one.ids, one.is_finished) for one in whole(DRAWS, decoding)] == together
    assert all(is_finished == (ids[-1] == sampled.END) and sampled.END not in ids[:-1] for ids, is_finished in together)


def test_a_prompt_runs_once_and_finished_answers_leave(model):
    sampler, shapes = Sampler(model, CPU), []
    assert sampler.uses_cache
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        samples = sampler(DRAWS, Decoding(30, 64, [sampled.END]))
    assert shapes[0] == (3, 10) and {width for _, width in shapes[1:]} == {1}
    assert sum(rows for rows, _ in shapes[1:]) <= 8 / 7 * sum(len(sample.ids) - 1 for sample in samples)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("gemma2", {"sliding_window": 4, "head_dim": 8, "num_key_value_heads": 1, "final_logit_softcapping": 2.0}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}),
        ("mixtral", {"num_local_experts": 4, "num_key_value_heads": 1, "output_router_logits": True}),
        ("bloom", {}),
        ("mamba", {"state_size": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_greedy_answers_are_those_of_whole_passes_of_the_stock_model(kind, changes):
    model = tiny.model(kind, sampled.CAUSAL, **changes).eval()
    sampler = Sampler(model, CPU)
    for draw, sample in zip(DRAWS[:3], sampler(DRAWS[:3], Decoding(40, 64, (), 0)), strict=True):
        logits = model(torch.tensor([[*draw.prompt, *sample.ids]])).logits[0, len(draw.prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == sample.ids and len(sample.ids) == 40
    assert sampler.uses_cache or kind == "mamba"


@pytest.mark.gpu
def test_decoding_a_1b_model_does_not_wait_for_the_host_at_each_token(simulated):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    config = transformers.LlamaConfig(vocab_size=128_256, num_key_value_heads=8, tie_word_embeddings=True, **shape)
    simulated.shapes_only = True
    with torch.device("cuda"):
        sampler = Sampler(sampled.CAUSAL.from_config(config, dtype=torch.bfloat16).eval(), torch.device("cuda"))
    sampler.uses_cache = True
    waits = []
    for count in (16, 48):
        simulated.read_meter()
        assert {len(sample.ids) for sample in sampler(DRAWS, Decoding(count, 64, ()))} == {count}
        waits.append(len(simulated.read_meter().waits))
    assert waits[1] - waits[0] == 2
