"""Sets a popart session up for the launcher's replicas. `import popdist` alone does not load popart."""

from __future__ import annotations

import popart
import popdist
from popxl.extending import as_int, register_library

__all__ = ["configureSessionOptions", "getDevice"]


def configureSessionOptions(opts: popart.SessionOptions) -> None:
    """Give the options this process's replicas, and their place among those of all processes."""
    if not isinstance(opts, popart.SessionOptions):
        raise TypeError(f"opts must be a popart.SessionOptions, not {opts!r}")
    opts.replicatedGraphCount = popdist.getNumLocalReplicas()
    opts.enableReplicatedGraphs = opts.replicatedGraphCount > 1
    opts.enableDistributedReplicatedGraphs = popdist.getNumInstances() > 1
    opts.globalReplicationFactor = popdist.getNumTotalReplicas()
    opts.globalReplicaOffset = popdist.getReplicaIndexOffset()


def getDevice(
    ipusPerReplica: int = 0, connectionType: popart.DeviceConnectionType = popart.DeviceConnectionType.Always
) -> popart.DeviceInfo:
    """The IPUs for this process's replicas. Each has as many as the launcher says, unless a number is given."""
    ipus = as_int(ipusPerReplica or popdist.getNumIpusPerReplica(), "ipusPerReplica")
    count = ipus * popdist.getNumLocalReplicas()
    return popart.DeviceManager().acquireAvailableDevice(count, connectionType=connectionType)


register_library(__name__)
