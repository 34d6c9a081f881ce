"""How the replicas of a run are shared among processes, as the launcher's environment variables tell it."""

from __future__ import annotations

import os
from typing import NamedTuple

REPLICAS_VARIABLE = "POPXL_REPLICAS"
IPUS_VARIABLE = "POPXL_IPUS_PER_REPLICA"

# Each launcher's names for the number of processes, this one's number, and its number on this machine.
# Slurm is last because mpirun may run inside it. Only srun sets its count: a batch script is one process.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)


class Launch(NamedTuple):
    """What a launcher asks of this process. Each instance holds an equal, consecutive run of the replicas.

    Attributes:
        launched: Whether a launcher started the process.
        instances: The number of processes.
        instance: This process's number.
        local_replicas: The replicas in each process.
        local_instance: This process's number among those on its machine.
        ipus_per_replica: The IPUs that the launcher was told each replica has.
    """

    launched: bool = False
    instances: int = 1
    instance: int = 0
    local_replicas: int = 1
    local_instance: int = 0
    ipus_per_replica: int = 1

    @property
    def total_replicas(self) -> int:
        """The replicas in all processes."""
        return self.instances * self.local_replicas

    @property
    def replica_offset(self) -> int:
        """The global index of this process's first replica."""
        return self.instance * self.local_replicas


def _number(variable: str, default: int, least: int = 0) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise ValueError(f"{variable} must be a whole number from {least} up, not {text!r}")
    return int(text) if text else default


def current_launch() -> Launch:
    """The facts that `popdist` reports and `Ir(replication="popdist")` follows.

    It needs no MPI, so an instance's own child processes, such as data loaders, get the same answers.
    """
    found = [names for names in _LAUNCHERS if os.environ.get(names[0]) and os.environ.get(names[1])]
    ipus = _number(IPUS_VARIABLE, 1, 1)
    if not found:
        launched, replicas = bool(os.environ.get(REPLICAS_VARIABLE)), _number(REPLICAS_VARIABLE, 1, 1)
        return Launch(launched, local_replicas=replicas, ipus_per_replica=ipus)
    instances, instance = _number(found[0][0], 1, 1), _number(found[0][1], 0)
    replicas = _number(REPLICAS_VARIABLE, instances, 1)
    if replicas % instances:
        raise ValueError(
            f"{instances} instances cannot share {REPLICAS_VARIABLE}={replicas} replicas equally"
        )
    local_instance = next((_number(names[2], 0) for names in found if names[2] in os.environ), 0)
    return Launch(True, instances, instance, replicas // instances, local_instance, ipus)
