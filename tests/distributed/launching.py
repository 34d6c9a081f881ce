"""Starts real MPI jobs that talk only over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

from popxl.cli.run import find_mpirun

HERE = Path(__file__).parent
PATIENCE = 120  # seconds, after which a job counts as hung

_LOCAL = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
# Of MPICH's two network modules, only libfabric works over loopback.
_LOOPBACK = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}
# MPICH then treats each process as a machine of its own, and uses TCP instead of shared memory.
AS_SEPARATE_HOSTS = {"MPIR_CVAR_NOLOCAL": "1"}


def finish(command, **variables):
    """Run a command to its end, which includes that of every process that holds its output open."""
    environment = {**os.environ, **_LOOPBACK, "OPENBLAS_NUM_THREADS": "1", **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.terminate()  # mpirun passes it on
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def popxl_run(instances, replicas, *script, **variables):
    options = ["--instances", instances, "--replicas", replicas, f"--mpi-args={' '.join(_LOCAL)}"]
    return finish([sys.executable, "-m", "popxl", "run", *options, *script], **variables)


def mpirun(instances, *script, **variables):
    return finish([find_mpirun(), *_LOCAL, "-n", instances, sys.executable, *script], **variables)


def reports(folder):
    """What each instance wrote, in order."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
