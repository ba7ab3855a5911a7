"""torchrun and horovodrun listen on every interface, so they get a network that has nothing but loopback."""

import os
import subprocess
import sys

import pytest


def on_loopback(script, folder, **variables):
    if sys.platform != "linux" or subprocess.run("unshare -rn ip link set lo up", shell=True).returncode:
        pytest.skip("needs a network namespace")
    command = ["unshare", "-rn", "--pid", "--kill-child", "--mount-proc", "sh", "-c", f"ip link set lo up; {script}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done
