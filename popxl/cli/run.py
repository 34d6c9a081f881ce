"""`popxl run`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence

from popxl.cli.arguments import positive
from popxl.distributed import instance, job
from popxl.distributed.launch import IPUS_VARIABLE, REPLICAS_VARIABLE

HELP = "run a script in several processes, which share its replicas"

# By default Open MPI refuses root, refuses more processes than cores, and may pin each to one core.
# Other launchers ignore these.
_OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.epilog = 'The script gets its replicas by making its Ir with replication="popdist".'
    parser.add_argument("--instances", type=positive, default=1, metavar="N", help="processes (default: 1)")
    parser.add_argument("--replicas", type=positive, metavar="R", help="replicas in all of them (default: N)")
    parser.add_argument(
        "--host", metavar="A,B", help="the machines, as mpirun takes them (default: this one)"
    )
    parser.add_argument(
        "--mpi-args",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="more for mpirun, as in --mpi-args='-l'",
    )
    parser.add_argument("script", help="a Python file")
    # Otherwise argparse lists them as required when the script is missing.
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own").required = False


def find_mpirun() -> str | None:
    """The launcher's path. One in this Python environment comes first, since mpi4py prefers its library."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    return shutil.which("mpirun", path=folders) or shutil.which("mpiexec", path=folders)


def run(arguments: argparse.Namespace) -> None:
    """Launch the script with this Python."""
    if not os.path.isfile(arguments.script):
        sys.exit(f"popxl run: there is no file {arguments.script!r}")
    program = [sys.executable, "--", arguments.script, *arguments.arguments]
    launch("popxl run", program, arguments.instances, arguments.replicas, arguments.host, arguments.mpi_args)


def launch(
    title: str,
    program: Sequence[str],
    instances: int,
    replicas: int | None,
    hosts: str | None,
    mpi_options: Sequence[str],
    ipus_per_replica: int = 1,
    verbose: bool = False,
) -> None:
    """Become the launcher, so that its signals and its status are the command's. `title` starts each message."""
    replicas = replicas or instances
    if replicas % instances:
        sys.exit(f"{title}: {instances} instances cannot share {replicas} replicas equally")
    variables = {REPLICAS_VARIABLE: str(replicas), IPUS_VARIABLE: str(ipus_per_replica)}
    command, environment = instance.command(variables, program), dict(os.environ)
    options = [*(["--host", hosts] if hosts else []), *mpi_options]
    if instances > 1 or options:
        mpirun = find_mpirun()
        if mpirun is None or importlib.util.find_spec("mpi4py") is None:
            sys.exit(f"{title}: {'mpi4py' if mpirun else 'mpirun'} was not found. {job.INSTALL_HINT}")
        command, environment = (
            [mpirun, "-n", str(instances), *options, *command],
            _OPEN_MPI_DEFAULTS | environment,
        )
    if verbose:
        print(f"{title}: {shlex.join(command)}", file=sys.stderr, flush=True)
    os.execvpe(command[0], command, environment)
