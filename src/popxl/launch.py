"""How the replicas of a run are shared among processes."""

from __future__ import annotations

from typing import NamedTuple


class Launch(NamedTuple):
    """What a launcher asks of this process. Each instance holds an equal, consecutive run of the replicas.

    Attributes:
        launched: Whether a launcher started the process.
        instances: The number of processes.
        instance: This process's number.
        local_replicas: The replicas in each process.
    """

    launched: bool = False
    instances: int = 1
    instance: int = 0
    local_replicas: int = 1

    @property
    def total_replicas(self) -> int:
        """The replicas in all processes."""
        return self.instances * self.local_replicas

    @property
    def replica_offset(self) -> int:
        """The global index of this process's first replica."""
        return self.instance * self.local_replicas


def current_launch() -> Launch:
    """The facts that `popdist` reports and `Ir(replication="popdist")` follows."""
    return Launch()
