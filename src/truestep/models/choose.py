"""Choose between the packed and the padded path, by trying the first against the second."""

import math
from collections.abc import Callable, Iterator, Sequence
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
from truestep.models.packed.regrouped import RegroupedRunner
from truestep.models.packed.runner import PackedRunner
from truestep.models.padded import PaddedRunner
from truestep.models.parts import find_parts
from truestep.models.pictures.classifier import PictureRunner
from truestep.models.probe import (
    abridged,
    picture_probe,
    probe_from,
    short_windows,
    widened,
    with_another_first,
    with_common_start,
)
from truestep.models.runner import Runner
from truestep.models.savings import MemoryPlan, Savings

_LARGE_LOGIT = 30.0  # As in a trained model.
_MOST_GAIN = 1000.0  # Within fp16's range.
_SEES_PADDING = Note(
    "this model's outputs depend on the padding, so its updates depend on how a batch is split.", "warning"
)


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
            _prepare_padded(padded, probe)
        if runner.chunks_vocabulary and probe[0].sequences[-1].read is not None:
            with _large_logits(padded, probe):
                _check_vocabulary_loss(runner, probe, _logits(padded, probe))
    return runner


def if_it_sees_padding(model: Any, samples: Sequence[Example]) -> list[Note]:
    """Return a warning if the stock model's outputs change with the padding."""
    return [_SEES_PADDING] if _sees_padding(_padded(model), probe_from(samples)) else []


def draws_own_masks(runner: Runner, samples: Sequence[Example]) -> bool:
    """Whether some of the model's randomness in training is not keyed, and so depends on the split."""
    if not runner.draws_masks or isinstance(runner, PictureRunner):
        return False
    with abridged(runner.model, runner.device):
        return _is_random(runner, probe_from(samples))


def _is_random(runner: Runner, probe: Sequence[Example]) -> bool:
    first, second = (_training_logits(runner, probe, seed) for seed in (0, 1))
    return _error(first, second) > _tolerance(first) / 20


def _padded(model: Any, **options: Any) -> PaddedRunner | PaddedPairRunner:
    return (PaddedPairRunner if is_encoder_decoder(model) else PaddedRunner)(model, **options)


def _sees_padding(padded: Runner, probe: Sequence[Example]) -> bool:
    return bool(_fault(lambda: torch.cat([_logits(padded, [one]) for one in probe]), _logits(padded, probe)))


def _prepare_padded(padded: Runner, probe: Sequence[Example]) -> None:
    if isinstance(padded, PaddedRunner):
        _learn_dropout(padded, probe)
    if _sees_padding(padded, probe):
        padded.by_length = isinstance(padded, PaddedRunner)
        padded.by_length &= not _sees_padding(padded, probe)
        ran = Note("The model's outputs depend on its padding, so it runs one length at a time.")
        padded.notes.append(ran if padded.by_length else _SEES_PADDING)


def _learn_dropout(runner: PaddedRunner | PackedRunner, probe: Sequence[Example]) -> None:
    with dropout_rate(runner.model, 0.1), assigned(runner, "calls_once", True), runner.dropout.learning():
        _training_logits(runner, probe, seed=0)


def _try_packing(
    padded: Runner, probe: Sequence[Example], pictured: Sequence[Example], options: dict[str, Any]
) -> Runner | str:
    """Return the packed runner, or what is wrong with it."""
    fault: str | None = "has no list of blocks"
    for kind in _packed_kinds(padded, probe, bool(pictured)) if padded.blocks else ():
        if isinstance(kind, str):
            return kind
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


def _packed_kinds(
    padded: Runner, probe: Sequence[Example], has_pictures: bool
) -> Iterator[Callable[..., Runner] | str]:
    """Yield the ways to pack a model, the quickest first, and perhaps a reason why no other is worth trying."""
    has_interface = text_model(padded.model)._can_set_attn_implementation()
    lacking = "would attend across sequences, since it does not use transformers' attention interface"
    if is_encoder_decoder(padded.model):
        yield PackedPairRunner if has_interface else lacking
        return
    parts = find_parts(padded, probe)
    if not set(parts.mixers).isdisjoint(padded.blocks):
        yield "mixes tokens in its blocks' own code"

    def ways(kind: type[PackedRunner], mixers: Any) -> list[Callable[..., Runner]]:
        return [partial(kind, prunes=prunes, mixers=mixers, tokenwise=parts.tokenwise) for prunes in (True, False)]

    if has_interface:
        yield from ways(PicturedRunner if has_pictures else PackedRunner, parts.beside_attention)
    if has_pictures:
        yield from () if has_interface else [lacking]
    elif _sees_padding(padded, probe):
        yield "would differ from itself, since it sees its padding"
    else:
        yield from ways(RegroupedRunner, parts.mixers)


def _fault_of_packing(packed: Runner, padded: Runner, probe: Sequence[Example]) -> str | None:
    with short_windows(packed.model), assigned(packed, "prunes_from", 0):  # A GPU would not prune so few tokens.
        if isinstance(packed, PackedRunner) and packed.mixers.kinds:
            with packed.mixers.learning(), assigned(packed, "calls_once", True):
                _logits(packed, widened(probe))
        found, first = _logits(packed, probe), len(_logits(padded, probe[:1]))
        if _error(_logits(packed, with_another_first(probe))[first:], found[first:]) > _tolerance(found) / 20:
            return "lets a sequence see its neighbour"
        if fault := _fault(lambda: found, _logits(padded, probe)):
            return fault
        if isinstance(packed, PackedRunner) and packed.pooling == "last":
            packed.can_share, alike = True, with_common_start(probe)
            packed.can_share = not _fault(lambda: _logits(packed, alike), _logits(padded, alike))
    # Dropout's keys have to fit the shapes that it sees.
    with assigned(packed, "prunes_from", 0):
        if isinstance(packed, PackedRunner):
            _learn_dropout(packed, probe)
        with dropout_rate(packed.model, 0.1):
            packed.draws_masks = _is_random(packed, probe)
    if packed.tiled:
        with assigned(packed, "plan", MemoryPlan({Savings(tiles=True): math.inf})), short_windows(packed.model):
            fault = _fault(lambda: _logits(packed, probe), found)
        if fault or packed.draws_masks:  # A tile that is computed again has to come out the same.
            packed.tiled = []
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
