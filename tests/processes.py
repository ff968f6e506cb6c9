"""Runs Python subprocesses in the repository root."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **environment):
    """Run Python and return the `CompletedProcess`. The timeout turns a hang into a failure."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def torchrun(world_size, *arguments):
    """Run a job of `world_size` ranks, with the rendezvous on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    return python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={world_size}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        *arguments,
        GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1],
        CUDA_VISIBLE_DEVICES="",
    )
