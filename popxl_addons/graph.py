"""Graphs whose inputs can be bound by name."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import popxl
from popxl import Tensor, ops
from popxl.transforms import GradGraphInfo
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories

if TYPE_CHECKING:
    from popxl_addons.module import Module

__all__ = ["BoundGraph", "GraphWithNamedArgs"]

TensorMap = Mapping[Tensor, Any]
GradInfos = Mapping[Any, Any]  # from a graph to its GradGraphInfo. Either may be a GraphWithNamedArgs


class BoundGraph:
    """A graph, and the caller's tensors for some of its inputs."""

    _graph_hint = "Call it with `.call(...)`"

    def __init__(self, graph: popxl.Graph, args: TensorMap | None = None) -> None:
        self.graph = graph
        self.args = dict(args or {})

    def bind(self, args: TensorMap) -> BoundGraph:
        """A copy with more bindings, which override these."""
        return BoundGraph(self.graph, {**self.args, **args})

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        """Call the graph with `targs` on its first inputs. `args` overrides the bindings."""
        return self.call_with_info(*targs, args=args).outputs

    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> ops.CallSiteInfo:
        """As `call`, returning the call site."""
        return ops.call_with_info(self.graph, *targs, inputs_dict={**self.args, **(args or {})})


class GraphWithNamedArgs:
    """A graph, and a tree of names for some of its inputs."""

    _graph_hint = "Call it with `.bind(variables).call(...)`, or take the plain graph from its `graph`"

    def __init__(
        self,
        graph: popxl.Graph,
        args: NamedTensors | None = None,
        grad_graph_info: GradGraphInfo | None = None,
        from_module: Module | None = None,
        aux: Mapping[str, Any] | None = None,
        called_graphs_grad_info: Mapping[popxl.Graph, GradGraphInfo] | None = None,
    ) -> None:
        if not isinstance(graph, popxl.Graph):
            raise TypeError(f"expected a graph, not {type(graph).__name__}")
        self.graph = graph
        self.args = args or NamedTensors()
        self.from_module = from_module
        self.aux = dict(aux or {})
        self.called_graphs_grad_info = dict(called_graphs_grad_info or {})
        self._grad_graph_info = grad_graph_info
        self._own_outputs = graph.outputs  # before any differentiation appends to them
        self._differentiated = False

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        """For a gradient graph, how it connects to its forward graph."""
        if self._grad_graph_info is None:
            raise AttributeError(f"{self.graph.name} has no grad_graph_info: it is not a gradient graph")
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, info: GradGraphInfo) -> None:
        self._grad_graph_info = info

    def bind(self, args: NamedTensors | None = None) -> BoundGraph:
        """Pair named inputs with the tensors under the same names. Names on one side only are skipped."""
        if args is not None and (not hasattr(args, "to_dict") or isinstance(args, NamedVariableFactories)):
            raise TypeError(f"bind needs NamedTensors, as from factories.init(), not {type(args).__name__}")
        return BoundGraph(self.graph, self.args.to_mapping(args or NamedTensors()))

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        """Call the graph with nothing bound by name."""
        return BoundGraph(self.graph).call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> ops.CallSiteInfo:
        """As `call`, returning the call site."""
        return BoundGraph(self.graph).call_with_info(*targs, args=args)

    def copy(self) -> GraphWithNamedArgs:
        """A new wrapper of the same graph, with its own tree of names."""
        twin = copy.copy(self)
        twin.args, twin.called_graphs_grad_info = self.args.copy(), dict(self.called_graphs_grad_info)
        return twin

    def autodiff(
        self,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
        called_graphs_grad_info: GradInfos | None = None,
        method: str = "auto",
        force: bool = False,
    ) -> GraphWithNamedArgs:
        """The gradient graph. The first three arguments are those of `popxl.transforms.autodiff`.

        `method` is "build_grad", "autodiff", or "auto" for the module's `build_grad` if it has one. Either appends
        outputs to this graph, so a second use needs `force`.
        """
        if method not in ("auto", "autodiff", "build_grad"):
            raise ValueError(f'method must be "auto", "autodiff" or "build_grad", not {method!r}')
        if self._differentiated and not force:
            raise Exception(
                f"{self.graph.name} has been differentiated already: pass force=True to do it again"
            )
        module = self.from_module
        if self._differentiated and grads_provided is None:
            grads_provided = self._own_outputs
        if method != "autodiff" and module is not None and module.has_build_grad:
            gradient = module.create_grad_graph(self, grads_provided, grads_required)
        elif method == "build_grad":
            raise ValueError(f"{self.graph.name} does not come from a module that has build_grad")
        else:
            infos = known_gradients(self, called_graphs_grad_info)
            info = popxl.transforms.autodiff(self.graph, grads_provided, grads_required, infos)
            gradient = GraphWithNamedArgs(info.graph, grad_graph_info=info)
        self._differentiated = True
        return gradient

    def print_schedule(self) -> str:
        """The graph's ops in order, as text. Nothing is printed."""
        return str(self.graph)

    def __repr__(self) -> str:
        return f"GraphWithNamedArgs[{self.graph.name}, args={self.args.keys_flat()}]"


def wrapped(graph: popxl.Graph | GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A wrapper as it is, or a plain graph in one with no names."""
    return graph if isinstance(graph, GraphWithNamedArgs) else GraphWithNamedArgs(graph)


def known_gradients(
    graph: GraphWithNamedArgs, supplied: GradInfos | None
) -> dict[popxl.Graph, GradGraphInfo]:
    """The gradient graphs of a graph's callees: those that it was traced with, overridden by those supplied."""
    return graph.called_graphs_grad_info | {
        wrapped(callee).graph: info.grad_graph_info if isinstance(info, GraphWithNamedArgs) else info
        for callee, info in (supplied or {}).items()
    }
