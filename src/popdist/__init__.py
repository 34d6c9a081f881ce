"""What the launcher says about a distributed run. Without a launcher there is one process with one replica."""

from popxl.launch import current_launch as _launch


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process."""
    return _launch().launched


def getInstanceIndex() -> int:
    """This process's number."""
    return _launch().instance


def getNumInstances() -> int:
    """The number of processes."""
    return _launch().instances


def getNumTotalReplicas() -> int:
    """The replicas that the launcher asks for, in all processes."""
    return _launch().total_replicas


def getNumLocalReplicas() -> int:
    """The replicas that the launcher asks for in this process."""
    return _launch().local_replicas


def getReplicaIndexOffset() -> int:
    """The number of this process's first replica."""
    return _launch().replica_offset


def init() -> None:
    """Join the other processes, if there are any."""
    _launch()
