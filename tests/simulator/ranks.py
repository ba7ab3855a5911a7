"""One rank of several on the simulated GPU. The others are taken to hold and to send just what this one does."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from simulator import costs
from simulator.device import gpu


def join(ranks):
    """Make this process the first of `ranks`, for the rest of its life. In a group of one, every value is right."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    new_group = dist.new_group

    def collective(name, kernel, args, whole, rounds=1):
        gpu.launch(name, kernel, args, lambda _: costs.of_collective(whole, ranks, rounds), args[:1])
        return _Done()

    def all_gather(output_tensor, input_tensor, *args, **options):
        def kernel(whole, part):
            whole.view(ranks, -1).copy_(part.flatten().clone())

        collective("all_gather", kernel, (output_tensor, input_tensor), output_tensor)

    def reduce_scatter(output, input, op=dist.ReduceOp.SUM, *args, **options):
        def kernel(part, whole):
            torch.mul(whole.view(ranks, -1)[0], ranks if op == dist.ReduceOp.SUM else 1, out=part.view(-1))

        collective("reduce_scatter", kernel, (output, input), input)

    def all_reduce(tensor, op=dist.ReduceOp.SUM, *args, **options):
        factor = ranks if op == dist.ReduceOp.SUM else 1
        return collective("all_reduce", lambda own: own.mul_(factor), (tensor,), tensor, rounds=2)

    def gather_objects(places, value, group=None):
        places[:] = [value] * ranks

    vars(dist).update(
        dict.fromkeys(("all_gather_single", "all_gather_into_tensor"), all_gather)
        | dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor"), reduce_scatter)
        | dict.fromkeys(("barrier", "broadcast", "broadcast_object_list"), lambda *args, **options: _Done()),
        all_reduce=all_reduce,
        all_gather_object=gather_objects,
        new_group=lambda members=None, timeout=None, backend=None: new_group(members, backend="fake"),
    )


class _Done:
    def wait(self):
        return True
