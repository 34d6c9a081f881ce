"""How a gradient graph connects to its forward graph."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from popxl._ir import Graph, Tensor
from popxl.errors import GradientError
from popxl.ops.call import CallSiteInfo


class ExpectedConnectionType(Enum):
    """Whether a gradient graph's tensor stands for a forward tensor, or for its gradient."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection:
    """What one input or output of a gradient graph stands for.

    Attributes:
        fwd_tensor: The tensor of the forward graph.
        connection_type: The tensor itself, or its gradient.
    """

    fwd_tensor: Tensor
    connection_type: ExpectedConnectionType

    def __init__(self) -> None:
        raise TypeError("use ExpectedConnection.value_of or ExpectedConnection.gradient_of")

    @classmethod
    def _create(cls, fwd_tensor: Tensor, connection_type: ExpectedConnectionType) -> ExpectedConnection:
        connection = object.__new__(cls)
        connection.fwd_tensor, connection.connection_type = fwd_tensor, connection_type
        return connection

    @classmethod
    def value_of(cls, fwd_tensor: Tensor) -> ExpectedConnection:
        """Stands for the forward tensor itself."""
        return cls._create(fwd_tensor, ExpectedConnectionType.Fwd)

    @classmethod
    def gradient_of(cls, fwd_tensor: Tensor) -> ExpectedConnection:
        """Stands for the forward tensor's gradient."""
        return cls._create(fwd_tensor, ExpectedConnectionType.FwdGrad)

    def __repr__(self) -> str:
        return f"ExpectedConnection({self.connection_type.name}, {self.fwd_tensor!r})"


class GradGraphInfo:
    """A gradient graph, and what its inputs and outputs stand for.

    Attributes:
        graph: The gradient graph.
        forward_graph: The graph that was differentiated.
        expected_inputs: What each input of the gradient graph stands for.
        expected_outputs: What each output of the gradient graph stands for.
    """

    graph: Graph
    forward_graph: Graph
    expected_inputs: tuple[ExpectedConnection, ...]
    expected_outputs: tuple[ExpectedConnection, ...]
    # Why autodiff gave an input no gradient. None means that it is zero.
    _without_gradient: dict[Tensor, GradientError | None]

    def __init__(self) -> None:
        raise TypeError("a GradGraphInfo comes from autodiff, or from GradGraphInfo.create")

    @classmethod
    def create(
        cls,
        graph: Graph,
        forward_graph: Graph,
        expected_inputs: Iterable[ExpectedConnection],
        expected_outputs: Iterable[ExpectedConnection],
    ) -> GradGraphInfo:
        """Describe a hand-written gradient graph, with a connection for each of its leading inputs and outputs."""
        info = object.__new__(cls)
        info.graph, info.forward_graph = graph, forward_graph
        info.expected_inputs, info.expected_outputs = tuple(expected_inputs), tuple(expected_outputs)
        info._without_gradient = {}
        _check_connections(info.expected_inputs, graph.inputs, forward_graph)
        _check_connections(info.expected_outputs, graph.outputs, forward_graph)
        if any(c.connection_type is ExpectedConnectionType.Fwd for c in info.expected_outputs):
            raise GradientError("every output of a gradient graph must be a gradient")
        graph.activations = info._activations()
        return info

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The **forward** tensor behind each input of the gradient graph."""
        return tuple(connection.fwd_tensor for connection in self.expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The **forward** tensor whose gradient each output is."""
        return tuple(connection.fwd_tensor for connection in self.expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The activations from a forward call, as the `inputs_dict` of a call of the gradient graph."""
        _check_site(fwd_call_info, self.forward_graph)
        return {inner: fwd_call_info.graph_to_parent(t) for inner, t in self._activations().items()}

    def _activations(self) -> dict[Tensor, Tensor]:
        return {
            inner: connection.fwd_tensor
            for inner, connection in zip(self.graph.inputs, self.expected_inputs, strict=False)
            if connection.connection_type is ExpectedConnectionType.Fwd
        }

    def fwd_graph_ins_to_grad_parent_outs(self, grad_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The results of a gradient call, keyed by the forward graph's inputs."""
        _check_site(grad_call_info, self.graph)
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The results of a gradient call, keyed by the forward call's arguments. Nothing is summed."""
        _check_site(fwd_call_info, self.forward_graph)
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        parents = fwd_call_info.parents  # an intermediate has none
        return {parents[inner]: gradient for inner, gradient in gradients.items() if inner in parents}

    def __repr__(self) -> str:
        def listed(connections: tuple[ExpectedConnection, ...]) -> str:
            return "[" + "".join(f"\n    {connection}" for connection in connections) + "\n  ]"

        return (
            f"GradGraphInfo[\n  graph={self.graph.name}\n  expected_inputs={listed(self.expected_inputs)}"
            f"\n  expected_outputs={listed(self.expected_outputs)}\n]"
        )


def _check_site(site: CallSiteInfo, graph: Graph) -> None:
    if not isinstance(site, CallSiteInfo):
        raise TypeError(f"expected the CallSiteInfo from ops.call_with_info, not {type(site).__name__}")
    if graph not in site.op.called_graphs:
        raise TypeError(
            f"the call site at {site.op.source} calls {site.op.called_graphs[0].name}, not {graph.name}"
        )


def _check_connections(
    connections: tuple[ExpectedConnection, ...], tensors: tuple[Tensor, ...], forward: Graph
) -> None:
    if len(connections) > len(tensors):
        raise GradientError(f"there are {len(connections)} connections for {len(tensors)} tensors")
    for connection, t in zip(connections, tensors, strict=False):
        if not isinstance(connection, ExpectedConnection):
            raise TypeError(f"expected ExpectedConnection.value_of or gradient_of, not {connection!r}")
        original = connection.fwd_tensor
        if original not in forward:
            raise GradientError(f"{original.name} is not a tensor of the forward graph {forward.name}")
        if original.shape != t.shape:
            raise GradientError(f"{t.name} ({t.spec}) cannot stand for {original.name} ({original.spec})")
