"""DeepSpeed's ZeRO stages. It shards and steps in fp32; precision, loss scale and clipping stay the engine's."""

import io
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.core.errors import InputError, require
from truestep.core.state import Shard
from truestep.core.weights import is_stored, widen
from truestep.parallel.strategies.base import OptimizerFactory, Result, Setup, elementwise
from truestep.parallel.strategies.sharded import Sharded
from truestep.parallel.strategies.state import PLAIN, optimizer_state

_LARGEST_BUCKET = 2**26  # Elements. DeepSpeed's default takes 2 GB, whatever the model.


class _Piece(NamedTuple):
    """The elements of one parameter that this process steps, and where they lie in the optimizer's flat tensor."""

    start: int
    size: int
    flat: Tensor
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        return flat.detach().narrow(0, self.offset, self.size)


class _Caller(nn.Module):
    """DeepSpeed must see each pass begin and end, and a pass is a function that calls the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Result]) -> Result:
        return run()


class DeepSpeed(Sharded):
    """Stages 1 and 2, in which every process has whole weights."""

    name = "deepspeed"

    def place(self, setup: Setup) -> None:
        if any(weight.dtype == torch.uint8 for weight in self.model.parameters()):
            raise InputError("DeepSpeed cannot split 4-bit weights. Use --strategy fsdp or --pipeline-stages.")
        widen(filter(is_stored, self.model.parameters()))
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        super().place(setup)
        self._weights = dict(self.model.named_parameters())
        self._shapes = {name: tuple(weight.shape) for name, weight in self._weights.items()}
        self._has_gradient = False
        self._idle: list[tuple[Tensor, Tensor]] = []

    def make_optimizer(self, optimizer: Optimizer | OptimizerFactory) -> Optimizer:
        optimizer = elementwise(super().make_optimizer(optimizer), "deepspeed")
        if any(weight.dtype != torch.float32 for weight in self._weights.values()):
            raise InputError("deepspeed needs all of the model's weights in fp32. Call model.float().")
        with redirect_stdout(io.StringIO()):
            self._library = _import_deepspeed(self.world.device)
            self.engine, *_ = self._library.initialize(
                model=_Caller(self.model), optimizer=optimizer, config=self._config()
            )
        for name, parameter in self.parameters.items():
            self.note_use(name, parameter)
        pieces = {name: self._piece(parameter) for name, parameter in self.parameters.items()}
        self._pieces = {name: piece for name, piece in pieces.items() if piece is not None}
        optimizer.register_step_post_hook(self._restore_idle)
        return optimizer

    def _config(self) -> dict[str, Any]:
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        bucket = 1024 + min(_LARGEST_BUCKET, sum(sizes) // 8) // 1024 * 1024
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,  # Its default is 1.
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self.settings.deepspeed_stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
                # By default stage 3 keeps a billion weights gathered, which is all of most models.
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
                "stage3_prefetch_bucket_size": bucket,
            },
        }

    def _piece(self, parameter: Any) -> _Piece | None:
        if (mapping := parameter._hp_mapping) is None:
            return None
        flat = self.engine.optimizer.single_partition_of_fp32_groups[mapping.param_group_index]
        address = mapping.lp_fragment_address
        return _Piece(address.start, address.numel, flat, mapping.hp_fragment_address.start)

    def _gradient(self, parameter: Any) -> Tensor:
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)

    def forward(self, run: Callable[[], Result]) -> Result:
        def under_autocast() -> Result:
            with self.precision.autocast():  # On CUDA, DeepSpeed turns off an autocast that began outside it.
                return run()

        with self.compute_weights():
            return self.engine(under_autocast)

    def backward(self, loss: Callable[[], Tensor], *, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        with self.compute_weights():
            self.engine.backward(self.engine(loss))
        self._has_gradient = last

    def own_gradients(self, used: set[str]) -> dict[str, Tensor]:
        idle = [piece.within(piece.flat) for name, piece in self._pieces.items() if name not in used]
        self._idle = [(weights, weights.clone()) for weights in idle]
        # DeepSpeed averages over the processes.
        return {name: values.mul_(self.world.size) for name, values in self._all_gradients().items() if name in used}

    def _all_gradients(self) -> dict[str, Tensor]:
        pieces = self._pieces.items()
        return {name: self._gradient(self.parameters[name]).detach().view(-1)[: piece.size] for name, piece in pieces}

    def _restore_idle(self, *_: Any) -> None:
        for weights, before in self._idle:
            weights.copy_(before)

    def whole(self, name: str) -> Tensor:
        return self.parameters[name]

    def own_slice(self, name: str, whole: Tensor) -> Tensor:
        return whole.reshape(-1).narrow(0, self._pieces[name].start, self._pieces[name].size)

    def apply(self) -> None:
        self._step()
        self.discard()
        self.share_buffers()

    def discard(self) -> None:
        if self._has_gradient:
            # It has no call that drops a sharded gradient, but its step drops one that is not finite.
            for gradient in self._all_gradients().values():
                gradient.fill_(torch.nan)
            self._step()
        super().discard()

    def _step(self) -> None:
        self._gradients, self._has_gradient = {}, False
        self.engine.step()

    def state(self, *, frozen: bool = False, optimizer: bool = True) -> dict[str, Shard]:
        state = self._model_state(frozen)
        for name, piece in self._pieces.items() if optimizer else ():
            for key, slot in optimizer_state(self.optimizer, {name: piece.flat}).items():  # type: ignore[dict-item]
                if slot.ndim:
                    state[key] = Shard(piece.within(slot), piece.start, self._shapes[name])
                elif piece.start == 0:
                    state[key] = Shard.whole(slot.clone())
        return state

    def _model_state(self, frozen: bool) -> dict[str, Shard]:
        return super().state(frozen=frozen, optimizer=False)

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor], *, optimizer: bool = True) -> None:
        for name, tensor in self.model_tensors(frozen=True).items():
            if f"model/{name}" in state:
                whole = state[f"model/{name}"]
                self._load_tensor(tensor, whole)
                if piece := self._pieces.get(name):
                    piece.within(piece.flat).copy_(self.own_slice(name, whole))
        if optimizer:
            self._load_optimizer(state)

    def _load_tensor(self, tensor: Any, whole: Tensor) -> None:
        tensor.copy_(whole)

    def _load_optimizer(self, state: Mapping[str, Tensor]) -> None:
        slots: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        steps_on_device = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
        for key in filter(lambda key: key.startswith("optimizer/"), state):
            _, slot, name = key.split("/", 2)
            if (piece := self._pieces.get(name)) is None:
                continue
            value, own = state[key], slots[piece.flat]
            if slot.endswith(PLAIN):
                own[slot.removesuffix(PLAIN)] = value.item()
            elif slot != "step" and tuple(value.shape) == self._shapes[name]:
                if slot not in own:
                    own[slot] = torch.zeros_like(piece.flat)
                piece.within(own[slot]).copy_(self.own_slice(name, value))
            else:
                own[slot] = value.to(piece.flat.device if steps_on_device else "cpu", copy=True)
        self.optimizer.state.clear()
        self.optimizer.state.update(slots)


class DeepSpeedStage3(DeepSpeed):
    """Each process has an equal run of every weight, padded at the end, in `ds_tensor`."""

    def _span(self, parameter: Any) -> tuple[int, int]:
        each = parameter.ds_tensor.numel()
        start = min(parameter.ds_numel, self.world.rank * each)
        return start, min(each, parameter.ds_numel - start)

    def _piece(self, parameter: Any) -> _Piece | None:
        zero, (start, count) = self.engine.optimizer, self._span(parameter)
        group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
        return _Piece(start, count, zero.fp32_partitioned_groups_flat[group], offset) if count else None

    def _gradient(self, parameter: Any) -> Tensor:
        return self._library.utils.safe_get_local_grad(parameter)

    def whole(self, name: str) -> Tensor:
        return self._library.utils.safe_get_full_fp32_param(self.parameters[name])

    def _model_state(self, frozen: bool) -> dict[str, Shard]:
        state = {f"model/{name}": Shard.whole(buffer) for name, buffer in self.buffers().items() if self.world.is_main}
        weight: Any
        for name, weight in (self._weights if frozen else self.parameters).items():
            start, count = self._span(weight)
            if count:
                state[f"model/{name}"] = Shard(weight.ds_tensor.detach()[:count], start, self._shapes[name])
        return state

    def load_state(self, state: Mapping[str, Tensor], *, optimizer: bool = True) -> None:
        self.engine.empty_partition_cache()  # Weights that are still gathered would not see the new values.
        super().load_state(state, optimizer=optimizer)

    def _load_tensor(self, tensor: Any, whole: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            start, count = self._span(tensor)
            tensor, whole = tensor.ds_tensor[:count], whole.reshape(-1)[start : start + count]  # type: ignore[attr-defined]
        tensor.copy_(whole)


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    library: Any = require("deepspeed", "deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's own calls.
    # Else it compiles this on the CPU, which takes a minute and leaves a lock that hangs the next start if cut short.
    library.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It remembers the process group, and an earlier job in this process may have had another.
    library.comm.comm.cdb = library.utils.groups._WORLD_GROUP = None
    return library
