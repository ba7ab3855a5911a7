"""Builds and loads device.cpp. It imports no torch, which has to find the device there when it starts."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = Path(find_spec("torch").origin).parent
_COMPILER = os.environ.get("CXX", "g++")
library = None


def obstacle():
    if sys.platform != "linux" or (_TORCH / "lib/libtorch_cuda.so").exists():
        return "the simulated GPU needs Linux and a CPU build of torch"
    if not shutil.which(_COMPILER):
        return f"the simulated GPU needs a C++ compiler, and {_COMPILER} was not found"
    assert "torch" not in sys.modules, "start the simulator before torch is imported"
    return None


def load():
    global library
    library = ctypes.CDLL(str(_built()))
    library.set_stream.argtypes = [ctypes.c_int64]
    library.count_graphs.argtypes = library.resize_storage.argtypes = [ctypes.c_int64] * 2


def _built():
    digest = hashlib.sha256(_SOURCE.read_bytes() + f"{_TORCH} {version('torch')}".encode()).hexdigest()[:16]
    path = _SOURCE.parent / "__pycache__" / f"device-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # Several processes may build it at once.
        against_torch = f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{_TORCH}/lib"
        subprocess.run([_COMPILER, "-std=c++20", "-shared", "-fPIC", _SOURCE, *against_torch, "-o", draft], check=True)
        draft.replace(path)
    return path


class _Memory:
    """The allocator's counters and switches, under their names in device.cpp."""

    def __getattr__(self, name):
        if library is None or name.startswith("_"):
            raise AttributeError(name)
        return ctypes.c_int64.in_dll(library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(library, name).value = value


memory = _Memory()
