"""What the launcher says about a distributed run. Without a launcher there is one process with one replica."""

import typing as _typing
from collections import abc as _abc

from popxl import extending as _extending


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process."""
    return _extending.current_launch().launched


def getInstanceIndex() -> int:
    """This process's number."""
    return _extending.current_launch().instance


def getLocalInstanceIndex() -> int:
    """This process's number among those on its machine."""
    return _extending.current_launch().local_instance


def getNumInstances() -> int:
    """The number of processes."""
    return _extending.current_launch().instances


def getNumTotalReplicas() -> int:
    """The replicas that the launcher asks for, in all processes."""
    return _extending.current_launch().total_replicas


def getNumLocalReplicas() -> int:
    """The replicas that the launcher asks for in this process."""
    return _extending.current_launch().local_replicas


def getNumIpusPerReplica() -> int:
    """What `poprun` was given as `--ipus-per-replica`, and otherwise 1."""
    return _extending.current_launch().ipus_per_replica


def checkNumIpusPerReplica(expected: int) -> bool:
    """Whether the launcher asks for this many IPUs in each replica. True without a launcher."""
    return not isPopdistEnvSet() or expected == getNumIpusPerReplica()


def getReplicaIndexOffset() -> int:
    """The number of this process's first replica."""
    return _extending.current_launch().replica_offset


def isUniformReplicasPerInstance() -> bool:
    """True, because a launch with unequal shares is refused."""
    return True


def init() -> None:
    """Join the other processes, if there are any. `Ir(replication="popdist")` does this too."""
    _extending.join_job()


initializeBackend = init


def isBackendInitialized() -> bool:
    """Whether this process has joined others, and has not left them."""
    return _extending.has_joined_job()


def finalizeBackend() -> None:
    """Wait for the other processes to end their work together. Python's exit does this too."""
    _extending.leave_job()


def synchronize() -> None:
    """Wait until every process has made this call."""
    _extending.synchronize_job()


def execute_on_instances(
    instances: _abc.Iterable[int], function: _abc.Callable[..., _typing.Any], *args: object, **kwargs: object
) -> _typing.Any:
    """Call `function` in these processes while the rest wait. Returns its result, or None in the rest."""
    chosen = set(instances)
    if not chosen <= set(range(getNumInstances())):
        raise ValueError(f"the instances are numbered from 0 to {getNumInstances() - 1}, unlike {chosen}")
    result = function(*args, **kwargs) if getInstanceIndex() in chosen else None
    synchronize()
    return result


_extending.join_job_early()  # here, because `import popxl` alone must not start MPI

_extending.register_library(__name__)
