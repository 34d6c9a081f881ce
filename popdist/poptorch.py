"""PopTorch's options for the launcher's replicas. `import popdist` alone does not load torch."""

from __future__ import annotations

from typing import Any, NoReturn

import popdist
import poptorch
from popxl.extending import as_int, register_library

__all__ = ["Options"]


def _refuse(setter: str) -> NoReturn:
    raise RuntimeError(
        f"{setter} cannot be used with popdist.poptorch.Options, where the launcher decides it"
    )


class _DistributedOptions(poptorch.options._DistributedOptions):
    """This instance's place, which cannot be changed."""

    def _read_environment(self) -> None:
        self.set(
            distributed_process_id=popdist.getInstanceIndex(),
            num_distributed_processes=popdist.getNumInstances(),
        )

    def disable(self) -> NoReturn:
        """Refused."""
        _refuse("Distributed.disable")

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> NoReturn:
        """Refused."""
        _refuse("Distributed.setEnvVarNames")

    def configureProcessId(self, process_id: int, num_processes: int) -> NoReturn:
        """Refused."""
        _refuse("Distributed.configureProcessId")


class Options(poptorch.Options):
    """Options with this instance's replicas and number. Gradients are combined over all instances."""

    def __init__(self, ipus_per_replica: int = 1) -> None:
        self.ipus_per_replica = as_int(ipus_per_replica, "ipus_per_replica")
        super().__init__()
        self._distributed = _DistributedOptions()
        self.set(replication_factor=popdist.getNumLocalReplicas())

    def replicationFactor(self, replication_factor: int) -> Any:
        """Refused."""
        _refuse("replicationFactor")

    def useIpuId(self, ipu_id: int) -> Any:
        """Refused."""
        _refuse("useIpuId")


register_library(__name__)
