"""A whole program."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from popxl._base.arguments import as_int
from popxl._base.handle import Handle
from popxl._base.hints import warn_if_misspelt
from popxl._ir import mutation, tracing
from popxl._ir.display import dot, notebook
from popxl._ir.graph import Graph, Names
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.session_options import IrOptions, SessionOptions, checked_replicas
from popxl._ir.streams import DeviceToHostStream, HostToDeviceStream, streams_of
from popxl.distributed.job import join
from popxl.distributed.launch import current_launch

if TYPE_CHECKING:
    from popxl.session.state import WeightSync

_ids = itertools.count()


class Ir(Handle):
    """A program: a main graph, the graphs that it calls, and how it is replicated.

    Args:
        replication: The number of replicas, or `"popdist"` to take it from the launcher (1 without one).
    """

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._id = next(_ids)
        self._names = Names()
        self._graphs = {"": Graph._create(self, "", self._names)}
        self._graph_numbers = itertools.count()
        self._options = IrOptions()
        self._remote_buffer_ids = itertools.count(1)
        self._weight_sync: WeightSync | None = None
        self._num_host_transfers = 1
        self._notes: list[str] = []
        if isinstance(replication, str) and replication == "popdist":
            self._follow_launcher()
        else:
            self.replication_factor = replication

    def _follow_launcher(self) -> None:
        join()
        launch = current_launch()
        self.replication_factor = launch.local_replicas
        if launch.instances > 1:
            self._options.enableDistributedReplicatedGraphs = True
            self._options.globalReplicationFactor = launch.total_replicas
            self._options.globalReplicaOffset = launch.replica_offset

    @property
    def id(self) -> int:
        """Unique in the process."""
        return self._id

    @property
    def main_graph(self) -> Graph:
        """The graph that a Session runs."""
        return self._graphs[""]

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """Every graph in creation order, the main graph first."""
        return tuple(self._graphs.values())

    @property
    def options(self) -> SessionOptions:
        """The options that a Session reads when it is made."""
        return self._options

    @property
    def notes(self) -> list[str]:
        """What its estimates say beside their findings. A front end adds where the program is not what was asked."""
        return self._notes

    @property
    def weight_sync(self) -> WeightSync | None:
        """Knows whether the host or a device has the newest weights. None until the first Session."""
        return self._weight_sync

    @weight_sync.setter
    def weight_sync(self, value: WeightSync | None) -> None:
        self._weight_sync, self._options._has_session = value, value is not None

    @property
    def replication_factor(self) -> int:
        """The number of replicas in all processes. It cannot change once there is a Session."""
        if self._options.enableDistributedReplicatedGraphs:
            return self._options.globalReplicationFactor
        return self._options._replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if self.weight_sync is not None:
            raise RuntimeError("the replication factor cannot change once a Session has been made")
        replicas = checked_replicas(value, "the replication factor")
        self._options.enableReplicatedGraphs, self._options.replicatedGraphCount = replicas > 1, replicas

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas in this process, which sizes host arrays."""
        return self._options._replicas

    @property
    def instance_replicas(self) -> range:
        """The global index of each replica in this process. Groupings count globally, host arrays locally."""
        first = self._options.globalReplicaOffset if self._options.enableDistributedReplicatedGraphs else 0
        return range(first, first + self._options._replicas)

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Divide the replicas into groups of `group_size` (by default as many as fit), `stride` apart.

        With 8 replicas, `group_size=4` gives (0, 1, 2, 3) and (4, 5, 6, 7), and `stride=2` gives (0, 2, 4, 6) and
        (1, 3, 5, 7). Set the replication factor first.
        """
        return ReplicaGrouping._strided(self, self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Iterable[int]) -> ReplicaGrouping:
        """Put replica r in group `assignment[r]`. The groups are equal in size, and numbered as they appear."""
        return ReplicaGrouping._assigned(self, assignment)

    @property
    def num_host_transfers(self) -> int:
        """How many transfers per stream the host's arrays have room for in one run. It adds no loop."""
        return self._num_host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        transfers = as_int(value, "num_host_transfers")
        if transfers < 1:
            raise ValueError(f"num_host_transfers must be at least 1, not {transfers}")
        self._num_host_transfers = transfers

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Trace a function or Module into a new graph.

        Each tensor or TensorSpec among the arguments, alone or in a list, becomes an input; annotate its
        parameter with `TensorByRef` to take it by reference. The returned tensors become the outputs.
        """
        bound = tracing.bind_arguments(fn, args, kwargs)
        graph = self.create_empty_graph(tracing.base_name(fn))
        try:
            tracing.trace(graph, fn, bound)
        except BaseException:
            mutation.discard_graph(graph)
            raise
        return graph

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """A new graph, to be filled under `with graph:`."""
        return mutation.add_graph(self, f"{name or 'graph'}_subgraph({next(self._graph_numbers)})")

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """The streams that some `host_load` reads."""
        return streams_of(self.graphs, HostToDeviceStream)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """The streams that some `host_store` writes."""
        return streams_of(self.graphs, DeviceToHostStream)

    def dot_checkpoint(self, check: str, save_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the Ir as it is now to `<logDir>/<check>_all.dot`, if that check is enabled.

        The option `dotChecks` and the colon-separated variable `POPART_DOT_CHECKS` enable checks, and `ALL`
        stands for every one. If neither is set, this call enables all. `save_dir` becomes the option `logDir`.
        Making a Session is the checkpoint `Final`.
        """
        dot.checkpoint(self, check, save_dir)

    if not TYPE_CHECKING:  # a type checker would let any name be set

        def __setattr__(self, name: str, value: object) -> None:
            warn_if_misspelt(self, name, ("num_host_transfers", "replication_factor"))
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError("an Ir cannot be copied: run the code that builds it again")

    def _repr_html_(self) -> str:
        return notebook.ir_html(self)

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"
