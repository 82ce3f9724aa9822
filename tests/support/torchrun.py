"""The real launcher, for what `run_on_ranks` cannot show: code that starts its own process group."""

import os
import socket
import subprocess
import sys

ENVIRON = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(ranks, port, *command):
    options = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split(), *map(str, command)]


def torchrun(ranks, *command):
    subprocess.run(launcher(ranks, free_port(), *command), env=os.environ | ENVIRON, check=True, timeout=300)
