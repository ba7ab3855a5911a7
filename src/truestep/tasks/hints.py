"""Types for annotations alone. `inspect` imports the tasks, and importing these for real takes seconds."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor as Tensor

    from truestep.models.loading import Pretrained as Pretrained
else:
    Tensor = Pretrained = Any
