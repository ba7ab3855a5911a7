"""A simulated H100 for a CPU build of torch. README.md says what it models, and what it cannot."""

from simulator import native


def start():
    """Give torch a `cuda` device for the rest of this process, or return why that cannot be done."""
    if obstacle := native.obstacle():
        return obstacle
    native.load()
    from simulator import libraries, operators, runtime

    operators.install()
    runtime.install()
    libraries.install()
    return None
