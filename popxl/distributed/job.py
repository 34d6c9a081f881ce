"""This process's part in a job: joining it, sharing the machine, and ending it."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import signal
import socket
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING, Any

from popxl.distributed.launch import current_launch
from popxl.distributed.peers import Peers, wait_until
from popxl.errors import RunError

if TYPE_CHECKING:
    from popxl._ir import SessionOptions

INSTALL_HINT = (
    'In the checkout, run: pip install ".[mpi]". If the machine has no MPI library, also: pip install mpich'
)

_peers: Peers | None = None
# Holds a process id: children inherit the hooks or the variables, but are no instances.
_JOINED_BY = "POPXL_JOINED_BY"


def _is_child_of_instance() -> bool:
    return os.environ.get(_JOINED_BY, str(os.getpid())) != str(os.getpid())


def launcher_ignores_early_exits() -> bool:
    """MPICH's mpirun leaves the others waiting for a process that exits, with any status, before it has joined."""
    return os.environ.get("PMI_SIZE", "1") != "1" and "MPI_LOCALNRANKS" in os.environ


def join_early() -> None:
    """Join the job now, if that is the only way to make the launcher notice this process's exit."""
    if launcher_ignores_early_exits() and importlib.util.find_spec("mpi4py"):
        join()


def load_mpi(initialize: bool = True) -> Any:
    """mpi4py's `MPI` module. Raises ImportError if it or the MPI library is missing."""
    try:
        import mpi4py

        if not initialize:
            mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"several instances need mpi4py and an MPI library ({error}). {INSTALL_HINT}"
        ) from None
    return MPI


def join() -> None:
    """Join the other instances, if a launcher has started any. The first call waits for them all."""
    global _peers
    if _peers is not None or _is_child_of_instance() or (launch := current_launch()).instances == 1:
        return
    mpi = load_mpi()
    if not mpi.Is_initialized():
        mpi.Init_thread()
        atexit.register(lambda: mpi.Is_finalized() or mpi.Finalize())
    world = mpi.COMM_WORLD
    if (world.rank, world.size) != (launch.instance, launch.instances):
        raise RunError(
            f"the launcher made this instance {launch.instance} of {launch.instances}, but {library_name(mpi)} sees "
            f"rank {world.rank} of {world.size}. Use that library's own mpirun, or give srun the right --mpi option"
        )
    communicator, request = world.Idup()
    wait_until(request.Test)
    _peers, os.environ[_JOINED_BY] = Peers(communicator), str(os.getpid())
    _end_all_on_failure()
    atexit.register(_leave_at_exit)
    _share_cores(_peers)


def _own_peers() -> Peers | None:
    """None in a forked child, whose copy of the communicator would take its parent's messages."""
    return None if _is_child_of_instance() else _peers


def has_joined() -> bool:
    """Whether this process is in a job of several instances, and has not left it."""
    peers = _own_peers()
    return peers is not None and not peers.has_left


def synchronize() -> None:
    """Join the job, and wait until every instance has made this call."""
    join()
    if peers := _own_peers():
        with peers.together():
            peers.meet("synchronize", "waits in popdist.synchronize()")


def leave() -> None:
    """Wait for the other instances to end too, if this process has joined any."""
    if peers := _own_peers():
        peers.leave()


def peers_holding(own: range, options: SessionOptions) -> Peers | None:
    """The instances that run the rest of a program's replicas, or None if the launcher started no such ones."""
    if not options.enableDistributedReplicatedGraphs:
        return None
    launch = current_launch()
    expected = len(own) * launch.instance, len(own) * launch.instances
    if (own.start, options.globalReplicationFactor) != expected:
        return None
    join()
    return _own_peers()


def library_name(mpi: Any) -> str:
    """Such as "MPICH 5.0.2"."""
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def abort(status: int) -> None:
    """End every instance at once, if this process is one of several."""
    can_abort = not load_mpi().Is_finalized() if _peers else launcher_ignores_early_exits()
    if _is_child_of_instance() or not can_abort:
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    try:
        time.sleep(0.2)  # the launcher drops the output that it has not yet passed on
    finally:
        if _peers is None:
            signal.raise_signal(signal.SIGKILL)  # a death by signal is the one that the launcher acts on
        load_mpi().COMM_WORLD.Abort(status)


def _end_all_on_failure() -> None:
    report = sys.excepthook

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            report(kind, error, trace)
        finally:
            abort(130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = report_and_abort


def _leave_at_exit() -> None:
    if _is_child_of_instance() or load_mpi().Is_finalized():
        return
    try:
        leave()
    except (RunError, KeyboardInterrupt):
        abort(130)


def _share_cores(peers: Peers) -> None:
    """Divide the engine's threads among the instances that may run on the same cores."""
    import _popxl_engine

    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    places = peers.meet("join", "is starting", (host, cores))
    sharers = sum(other_host == host and not cores.isdisjoint(others) for other_host, others in places)
    _popxl_engine.set_thread_count(max(1, min(_popxl_engine.thread_count(), len(cores) // sharers)))


if launcher_ignores_early_exits():
    _end_all_on_failure()
