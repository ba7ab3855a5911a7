import gc
import os
import sys
from unittest import mock

import pytest
import simulator
from sampling import left_out

# Set before transformers is imported, and inherited by the commands that tests start.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
NO_GPU = pytest.StashKey()  # Why the tests marked `gpu` cannot run.


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the slow tests, and every case of the others.")
    parser.addoption("--real-gpu", action="store_true", help="With `-m gpu`, use this machine's GPU.")


def pytest_configure(config):
    """The GPU tests have a run of their own, since the others expect the CPU's arithmetic."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        config.stash[NO_GPU] = "the GPU tests run apart from the others, under `pytest -m gpu`"
    elif not config.option.real_gpu:
        config.stash[NO_GPU] = simulator.start()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := item.config.stash.get(NO_GPU, None)):
        pytest.skip(reason)


@pytest.fixture
def simulated(pytestconfig):
    """The simulated GPU, for the tests that look inside it."""
    if pytestconfig.option.real_gpu:
        pytest.skip("needs the simulated GPU")
    from simulator import runtime
    from simulator.device import gpu

    size = runtime.PROPERTIES.total_memory
    gpu.read_meter()
    yield gpu
    gpu.shapes_only = False
    runtime.set_memory(size)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each full collection would walk through all that torch and transformers have imported, which takes a second."""
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(scope="session", autouse=True)
def absl_without_pytests_stream():
    """Importing mlflow 3.9 closes every log handler, and absl's would take pytest's captured stderr with it."""
    if absl := sys.modules.get("absl.logging"):
        absl.get_absl_handler().python_handler.setStream(sys.__stderr__)


@pytest.fixture(scope="session", autouse=True)
def without_mps():
    with mock.patch("torch.backends.mps.is_available", return_value=False):
        yield


@pytest.fixture(scope="session", autouse=True)
def without_unwrapping():
    """To save a model, transformers would import DeepSpeed, only to see that the model is not one of its engines."""
    with mock.patch("transformers.modeling_utils.unwrap_model", lambda model: model):
        yield


@pytest.fixture(scope="session", autouse=True)
def without_curves():
    """Drawing them takes longer than a tiny run. Reports are still written, and `with_curves` gives them a picture."""
    from truestep.runs.reports.report import _curves

    with mock.patch("truestep.runs.reports.report._curves", return_value=None):
        yield _curves


@pytest.fixture
def with_curves(without_curves, monkeypatch):
    monkeypatch.setattr("truestep.runs.reports.report._curves", without_curves)


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    if not (config.option.all or config.option.real_gpu):
        for_later = set(left_out(items))
        config.hook.pytest_deselected(items=list(for_later))
        items[:] = [item for item in items if item not in for_later]
    for item in items:
        if config.pluginmanager.hasplugin("xdist"):
            # One worker takes a whole file, or every test of the pool, so that their fixtures are made once.
            item.add_marker(pytest.mark.xdist_group("pool" if "pool" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TRUESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """`saved_model("gpt2")` is the folder of a tiny model without a head."""
    import tiny

    folders = {}

    def folder(kind="bert"):
        if kind not in folders:
            folders[kind] = tiny.save(tmp_path_factory.mktemp(kind), kind)
        return folders[kind]

    return folder


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its status, stdout and stderr."""
    from truestep.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def pool():
    from parallel.pool import Pool

    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    from parallel.layouts import Inputs

    return Inputs(tmp_path_factory.mktemp("inputs"))
