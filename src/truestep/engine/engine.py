"""The engine: the true step for any PyTorch model, in a loop of your own or in truestep's."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.core.callbacks import StepResult
from truestep.core.errors import InputError
from truestep.core.messages import say, warn
from truestep.core.precision import Precision
from truestep.core.settings import flag
from truestep.core.weights import HALF, is_stored, outline, with_weights
from truestep.engine.clipping import Clipping
from truestep.engine.factors import factor_names
from truestep.engine.inference import Inference
from truestep.engine.loader import Collate, Loader
from truestep.engine.loss_scale import SHARED
from truestep.engine.settings import EngineSettings
from truestep.engine.step import Updater
from truestep.engine.tensor_loss import CountFunction, LossFunction, TensorLoss
from truestep.engine.tensors import concatenate, map_rows, to_device
from truestep.models.architectures import find_blocks
from truestep.models.tensor_plan import plan_for
from truestep.parallel.join import join
from truestep.parallel.strategies import choose
from truestep.parallel.strategies.base import OptimizerFactory, Setup


class Engine:
    """Takes the whole-batch update, however the batch is split over micro-batches and processes.

    `optimizer` is an optimizer, or a function from the parameters to one, which sharding needs. `settings` are the
    clipping, precision and hardware settings of the commands, such as `precision="bf16"`, `micro_batch_size=8` or
    `clip="none"`; as there, the norm is clipped at 1 by default. `seed` keys the loader's order and the dropout masks.
    `factors` names further `{"u": [...], "v": [...]}` parameters for `clip="factorized"`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | OptimizerFactory,
        *,
        seed: int = 0,
        factors: Mapping[str, Iterable[Tensor]] | None = None,
        **settings: Any,
    ) -> None:
        self.settings = EngineSettings.parse(settings)
        self.model, self.seed = model, seed
        self.world = join(self.settings)
        self.device = self.world.device
        self.precision = Precision.choose(self.settings.precision, self.device)
        _refuse_unfit(model)
        blocks = find_blocks(model)
        if self.settings.gradient_checkpointing and not blocks:
            raise InputError("gradient_checkpointing needs the model's blocks in an nn.ModuleList or nn.Sequential.")
        self.recomputed_blocks = blocks if self.settings.gradient_checkpointing else []
        clipping = Clipping.from_settings(self.settings, factor_names(model, factors))
        self._outline = outline(model) if self.world.size > 1 or self.settings.strategy else None
        setup = Setup(model, blocks, optimizer, self.precision, self.settings, self.world)
        setup = replace(setup, host_weights=self._host_weights())
        if self.settings.tensor_parallel > 1:
            setup = replace(setup, tensor_plan=plan_for(model, self.settings.tensor_parallel, self.device))
        self.strategy = choose.create(setup)
        self.optimizer = self.strategy.optimizer
        self.updater = Updater(self.strategy, clipping, self.settings, seed)
        self.inference = Inference(self.updater)
        scale = self.updater.scale
        if scale is None and (idle := [name for name in self.settings.changed() if name.startswith("loss_scale")]):
            warn(f"{flag(idle[0])} has no effect, since the precision here is {self.precision.name}.")
        where = self.device if self.world.size == 1 else f"{self.world.size} processes ({self.strategy.name})"
        scaled = "" if scale is None else f", with a loss scale of {self.settings.loss_scale:g}"
        say(f"Training on {where} in {self.precision.name}{scaled}.")

    def _host_weights(self) -> Sequence[nn.Parameter]:
        """Choose the weights that stay on the host. In a loop of your own, the model has to work at any time."""
        return ()

    @property
    def steps(self) -> int:
        """The updates taken or skipped so far."""
        return self.updater.steps

    @property
    def loss_scale(self) -> float | dict[str, float]:
        """The loss scale in use: 1 unless the precision is fp16, and a dict with `loss_scale_per_loss`."""
        if (scale := self.updater.scale) is None:
            return 1.0
        return dict(scale.scales) if self.settings.loss_scale_per_loss else scale[SHARED]

    def step(self, batch: Any, loss_fn: LossFunction, count: CountFunction | None = None) -> StepResult:
        """Take one update on `batch`, this process's share of the global batch.

        `loss_fn(model, micro_batch)` returns a mean, or a list or dict of means, which add up. `count(micro_batch)`
        gives their denominators, one number or one for each loss; by default the number of rows. Each mean is
        weighted by its share of the global count. The model's train or eval mode is left as you set it.
        """
        if self.settings.compile == "on":
            raise InputError('compile="on" is for the models that truestep packs. Call torch.compile on your own.')
        if self.settings.offload == "on":
            raise InputError('offload="on" is for the Hugging Face models that truestep runs itself. Leave it out.')
        loss = TensorLoss(self.model, loss_fn, count, self.device, self.recomputed_blocks)
        result = self.updater.start(batch, loss)()
        self.updater.recovery.fail_if_diverged(result.step)
        return result

    def loader(
        self,
        dataset: Any,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        prefetch_factor: int | None = None,
        start: int | None = None,
    ) -> Loader:
        """This process's share of each global batch of `batch_size`; of a very short one, that may be no rows.

        Each iteration is one whole epoch, reshuffled. `collate_fn` defaults to the data set's own, then to torch's.
        Memory is pinned on CUDA unless you say otherwise. To resume within an epoch, give `start=engine.steps`.
        """
        return Loader(
            dataset,
            batch_size,
            (self.strategy.replica, self.strategy.replicas),
            seed=self.seed,
            shuffle=shuffle,
            collate_fn=collate_fn,
            start=start,
            taken_before=self.steps,
            num_workers=num_workers,
            pin_memory=pin_memory is not False and self.device.type == "cuda",
            prefetch_factor=prefetch_factor,
        )

    def gather(self, tensors: Any) -> Any:
        """Every replica's rows of a tensor, or of tuples, lists and dicts of tensors, in order, on every process.

        Called for each batch of a loader, it gives that batch's examples once each. A scalar counts as one row.
        """
        rows = torch.utils._pytree.tree_map_only(Tensor, lambda tensor: torch.atleast_1d(tensor.detach()), tensors)
        if self.world.size == 1:
            return rows
        shares = dict(self.world.gather((self.strategy.replica, to_device(rows, "cpu"))))
        whole = concatenate([shares[replica] for replica in sorted(shares)])
        return map_rows(lambda part, own: part.to(own.device) if isinstance(own, Tensor) else part, whole, rows)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context in which forward passes run, for your own evaluation."""
        return self.precision.autocast()

    def state_dict(self) -> dict[str, Any]:
        """A whole copy of the weights that train, the optimizer's state, the step and the loss scale.

        Tensors are keyed by parameter name, so any other hardware layout can load them. Call it on every process.
        """
        progress = self.updater.state_dict()
        return {"tensors": self.strategy.whole_state(), **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. The optimizer's settings, such as its learning rate, stay as they are."""
        tensors = state["tensors"]
        if missing := [name for name in self.strategy.parameters if f"model/{name}" not in tensors]:
            raise InputError(f"the saved state has no {missing[0]}; it belongs to another model.")
        self.updater.load_state_dict(state)
        self.strategy.load_state(tensors)

    def whole_model(self) -> nn.Module:
        """The model with all of its weights: itself, or a copy on the CPU where a strategy has sharded or cut it.

        Call it on every process.
        """
        if not self.strategy.alters_model:
            return self.model
        state, shapes = self.strategy.whole_state(frozen=True, optimizer=False), self.outline()
        names = {weight: name for name, weight in shapes.named_parameters()}
        whole = with_weights(shapes, lambda weight: state[f"model/{names[weight]}"])
        for name, buffer in whole.named_buffers():
            buffer.data = state.get(f"model/{name}", buffer.data.cpu())
        return whole

    def outline(self) -> nn.Module:
        # A copy of the whole model whose parameters have no values.
        return self._outline if self._outline is not None and self.strategy.alters_model else outline(self.model)

    def release(self) -> None:
        """Free the optimizer's state and the device's cached memory, for the next run in this process."""
        self.optimizer.state.clear()
        torch.cuda.empty_cache()


def _refuse_unfit(model: nn.Module) -> None:
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trainable:
        raise InputError("the model has no parameter that requires a gradient, so there is nothing to train.")
    for name, weight in trainable.items():
        if weight.dtype in HALF and not is_stored(weight):
            raise InputError(
                f"{name} is {weight.dtype}, in which small updates round to nothing. "
                'Call model.float(), and ask for precision="bf16" or "O2" instead.'
            )
