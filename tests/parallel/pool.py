"""Groups of gloo processes that stay up from test to test, since starting one takes longer than most tests."""

import gc
import multiprocessing
import os
import pickle
import runpy
import sys
import time
from functools import cache
from multiprocessing.connection import wait
from unittest import mock

from truestep.parallel.workers import Workers, report_uncaught_errors

_SECONDS = 300
# One server imports these, and each process is a fork of it.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("pytest", "peft", "torch.distributed.fsdp", "torch.distributed.pipelining"),
        "deepspeed.runtime.zero.muon.muon_optimizer",  # Else DeepSpeed's first run would import it, with Inductor.
        *(f"truestep.{module}" for module in ("jobs.compress", "api.finetuner")),
        *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("bert", "gpt2", "llama")),
    ]
)


class Pool:
    def __init__(self):
        self.groups = {}

    def run(self, size, function, *args, **kwargs):
        """Each process's result of a test module's function."""
        if size not in self.groups:
            self.groups[size] = _Group(size)
        try:
            return self.groups[size].call(function.__code__.co_filename, function.__name__, args, kwargs)
        except BaseException:
            self.groups.pop(size).close()
            raise

    def close(self):
        for group in self.groups.values():
            group.close()


class _Group(Workers):
    """They meet and report errors as truestep's own workers do."""

    def __init__(self, size):
        super().__init__(size)
        # Their ends stay open here too, so that a death shows as a status and not as a broken pipe.
        self.pipes, self.theirs = zip(*(_CONTEXT.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            _CONTEXT.Process(target=_serve, args=(self.environment(rank), self.theirs[rank])) for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def call(self, *request):
        # Plain pickles: a pipe's own would put tensors in shared memory.
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps(request))
        results, deadline = {}, time.monotonic() + _SECONDS
        endings = [process.sentinel for process in self.processes]
        while awaited := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait([*awaited, *endings], deadline - time.monotonic())
            assert ready, "the processes hang"
            if any(status is not None for status in self.statuses().values()):
                raise self.failure()
            results |= {pipe: pickle.loads(pipe.recv_bytes()) for pipe in ready if pipe in awaited}
        return [results[pipe] for pipe in self.pipes]

    def statuses(self):
        return {rank: process.exitcode for rank, process in enumerate(self.processes)}

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        super().close()


def _serve(environment, pipe):
    os.environ.update(environment, TRUESTEP_PARENT=str(os.getppid()))
    report_uncaught_errors()
    mock.patch("truestep.runs.reports.report._curves", return_value=None).start()  # As `without_curves` does.
    load = cache(runpy.run_path)
    try:
        while True:
            gc.freeze()  # As `quick_collections` does.
            file, name, args, kwargs = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(pickle.dumps(load(file)[name](*args, **kwargs)))
            gc.collect()
    except BaseException:
        sys.excepthook(*sys.exc_info())
