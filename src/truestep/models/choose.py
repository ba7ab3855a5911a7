"""Choose between the packed and the padded path, by trying the first against the second."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from truestep.core.devices import own_generators
from truestep.core.errors import first_line
from truestep.core.examples import Example
from truestep.core.forward import Request
from truestep.core.messages import Note
from truestep.core.patching import assigned, in_mode
from truestep.models.architectures import is_encoder_decoder, sees_only_pictures, text_model
from truestep.models.dropout import dropout_rate
from truestep.models.encoder_decoder.packed import PackedPairRunner
from truestep.models.encoder_decoder.padded import PaddedPairRunner
from truestep.models.packed.pictured import PicturedRunner
from truestep.models.packed.runner import PackedRunner
from truestep.models.padded import PaddedRunner
from truestep.models.pictures.classifier import PictureRunner
from truestep.models.probe import (
    abridged,
    picture_probe,
    probe_from,
    short_windows,
    with_another_first,
    with_common_start,
)
from truestep.models.runner import Runner

_LARGE_LOGIT = 30.0  # As in a trained model.
_MOST_GAIN = 1000.0  # Within fp16's range.


def choose_runner(
    model: Any, samples: Sequence[Example], device: torch.device, *, packing: bool = True, **options: Any
) -> Runner:
    """Find the fastest runner that gives the stock model's outputs on `samples`. Its `notes` say why it is that one.

    `options` are those of `Runner`.
    """
    if sees_only_pictures(model.config):
        return PictureRunner(model, device=device, **options)
    probe, pictured, padded = probe_from(samples), picture_probe(samples), _padded(model, device=device, **options)
    runner: Runner = padded
    with abridged(model, device, towers=bool(pictured)):
        if not packing:
            runner.notes.append(Note("Running padded, as --no-packing asks."))
        elif isinstance(outcome := _try_packing(padded, probe, pictured, options), str):
            runner.notes.append(Note(f"Running padded: packed, this {model.config.model_type} model {outcome}."))
        else:
            runner = outcome
        if runner is padded:
            runner.notes += if_it_sees_padding(model, samples, device)
        if runner.chunks_vocabulary and probe[0].sequences[-1].read is not None:
            with _large_logits(padded, probe):
                _check_vocabulary_loss(runner, probe, _logits(padded, probe))
        if runner is padded:
            padded.learn_dropout(probe)
    return runner


def if_it_sees_padding(model: Any, samples: Sequence[Example], device: torch.device | None = None) -> list[Note]:
    """Return a warning if the stock model's outputs change with the padding."""
    padded, probe = _padded(model, device=device), probe_from(samples)
    sees = _fault(lambda: torch.cat([_logits(padded, [one]) for one in probe]), _logits(padded, probe))
    warning = "this model's outputs depend on the padding, so its updates depend on how a batch is split."
    return [Note(warning, "warning")] if sees else []


def draws_own_masks(runner: Runner, samples: Sequence[Example]) -> bool:
    """Whether some of the model's randomness in training is not keyed, and so depends on the split."""
    with abridged(runner.model, runner.device):
        first, second = (_training_logits(runner, probe_from(samples), seed) for seed in (0, 1))
    return _error(first, second) > _tolerance(first) / 20


def _padded(model: Any, **options: Any) -> PaddedRunner | PaddedPairRunner:
    return (PaddedPairRunner if is_encoder_decoder(model) else PaddedRunner)(model, **options)


def _try_packing(
    padded: Runner, probe: Sequence[Example], pictured: Sequence[Example], options: dict[str, Any]
) -> Runner | str:
    """Return the packed runner, or what is wrong with it."""
    if not (text_model(padded.model)._can_set_attn_implementation() and padded.blocks):
        return "would attend across sequences, since it does not use transformers' attention interface"
    kinds: list[Callable[..., Runner]] = [
        partial(PicturedRunner if pictured else PackedRunner, prunes=prunes) for prunes in (True, False)
    ]
    for kind in [PackedPairRunner] if is_encoder_decoder(padded.model) else kinds:
        try:
            packed = kind(padded.model, device=padded.device, **options)
            fault = _fault_of_packing(packed, padded, probe)
            if fault is None and isinstance(packed, PicturedRunner):
                fault = _fault_with_pictures(packed, padded, probe[0], pictured[0])
        except Exception as failure:  # Whatever stops the fast path, the stock one is there.
            fault = f"fails ({first_line(failure)})"
        if fault is None:
            return packed
    return str(fault)


def _fault_of_packing(packed: Runner, padded: Runner, probe: Sequence[Example]) -> str | None:
    with short_windows(packed.model), assigned(packed, "prunes_from", 0):  # A GPU would not prune so few tokens.
        found, first = _logits(packed, probe), len(_logits(padded, probe[:1]))
        if _error(_logits(packed, with_another_first(probe))[first:], found[first:]) > _tolerance(found) / 20:
            return "lets a sequence see its neighbour"
        if fault := _fault(lambda: found, _logits(padded, probe)):
            return fault
        if isinstance(packed, PackedRunner) and packed.pooling == "last":
            packed.can_share, alike = True, with_common_start(probe)
            packed.can_share = not _fault(lambda: _logits(packed, alike), _logits(padded, alike))
    # Dropout's keys have to fit the shapes that it sees.
    with dropout_rate(packed.model, 0.1), assigned(packed, "prunes_from", 0):
        _training_logits(packed, probe, seed=0)
    return None


def _fault_with_pictures(packed: PicturedRunner, padded: Runner, plain: Example, pictured: Example) -> str | None:
    """Compare a picture behind a text, and find out whether its tokens attend both ways."""
    with short_windows(packed.model):
        expected, errors = _logits(padded, [pictured]), {}
        for packed.both_ways in (False, True):
            found = _logits(packed, [plain, pictured])[-len(expected) :]
            errors[packed.both_ways] = _error(found, expected)
    packed.both_ways = errors[True] < errors[False] / 2
    error = errors[packed.both_ways]
    return None if error < _tolerance(expected) else f"differs from the stock output for a picture by {error:.1g}"


def _logits(runner: Runner, examples: Sequence[Example]) -> Tensor:
    with runner.inferring():
        return runner(examples).logits


def _training_logits(runner: Runner, examples: Sequence[Example], seed: int) -> Tensor:
    with runner.installed(), torch.no_grad(), in_mode(runner.model, training=True), own_generators(runner.device, seed):
        return runner(examples).logits


def _large_logits(padded: Runner, probe: Sequence[Example]) -> RemovableHandle:
    """Scale up the head's input for a while, since a soft cap hardly changes a new model's small logits."""
    gain = (_LARGE_LOGIT / _logits(padded, probe).abs().max()).clamp(1, _MOST_GAIN).item()
    return padded.decoder.register_forward_pre_hook(lambda _, args: (args[0] * gain, *args[1:]))


def _check_vocabulary_loss(runner: Runner, probe: Sequence[Example], logits: Tensor) -> None:
    """Turn the chunked loss off if the head does something to its logits that it does not know of."""
    targets = logits.argmin(-1)
    expected = F.cross_entropy(logits, targets, reduction="sum")
    parts = targets.cpu().split([len(example.target) for example in probe])
    labelled = [example._replace(target=part.numpy()) for example, part in zip(probe, parts, strict=True)]
    with runner.inferring():
        fault = _fault(lambda: runner(labelled, Request(("vocabulary_loss",))).vocabulary_loss, expected)
    if fault:
        runner.notes.append(Note(f"Taking the stock loss: in chunks, this model's head {fault}."))
        runner.chunks_vocabulary = False


def _fault(compute: Callable[[], Tensor], expected: Tensor) -> str | None:
    try:
        error = _error(compute(), expected)
    except Exception as failure:  # Whatever stops the fast path, the stock one has just been seen to work.
        return f"fails ({first_line(failure)})"
    return None if error < _tolerance(expected) else f"differs from the stock output by {error:.1g}"


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        raise ValueError("its output has another shape")
    return ((found - expected).norm() / expected.norm().clamp(min=1e-6)).item()


def _tolerance(values: Tensor) -> float:
    return 2e-4 if values.device.type == "cpu" and torch.get_float32_matmul_precision() == "highest" else 5e-3
