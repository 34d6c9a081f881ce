"""Variables: tensors that keep their value from run to run."""

from __future__ import annotations

from collections.abc import Callable

from popxl.arguments import Shape
from popxl.context import get_current_graph
from popxl.tensor.base import StoredTensor
from popxl.tensor.spec import TensorSpec
from popxl.utils import Array


class Variable(StoredTensor):
    """A tensor of the main graph that keeps its value between runs, and has a copy on the host."""

    _host: Array | Callable[[], Array]

    @classmethod
    def _holding(cls, host: Array | Callable[[], Array], spec: TensorSpec, name: str | None) -> Variable:
        """A new variable. A callable `host` is asked for the data only when that is first needed."""
        graph = get_current_graph()
        if graph is not graph.main_graph:
            raise ValueError(
                f"variables belong in the main graph, but the current graph is {graph.name}. "
                "Make the variable outside and pass it in as an argument"
            )
        variable = cls._declare(name, spec)
        variable._host = host
        return variable

    def _host_copy(self) -> Array:
        if callable(self._host):
            self._host = self._host()
        return self._host

    @property
    def in_sync_with_ipu(self) -> bool:
        """False from a run until the next transfer to the host."""
        return self.ir._host_in_sync

    @property
    def shape_on_replica(self) -> Shape:
        """The same as `shape`."""
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        """The shape of the host's data."""
        return self.shape
