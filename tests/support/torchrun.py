"""The real launcher, for what `run_on_ranks` cannot show: code that starts its own process group."""

import os
import socket
import subprocess
import sys


def torchrun(ranks, *command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    )
    environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, *launcher.split(), *map(str, command)], env=environ, check=True, timeout=300
    )
