"""Gradient graphs from a module's `build_grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import popxl
from popxl import Tensor, editing
from popxl.extending import names_user_line, not_a_tensor, open_blocks, signature_of
from popxl.transforms import ExpectedConnection, GradGraphInfo
from popxl_addons._shared import assigned
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.recording import current_recording, recording

if TYPE_CHECKING:
    from popxl_addons.module import Module


class _GradientTrace:
    """What one run of `build_grad` has read and set."""

    def __init__(self, module: Module, forward: GraphWithNamedArgs) -> None:
        self.module, self.forward = module, forward
        self.saved: dict[Tensor, Tensor] = {}  # the input for each aux tensor, in order of first read
        self.variable_gradients: dict[Tensor, Tensor] = {}
        self._depth = len(open_blocks().graphs)

    def input_for(self, key: str, t: Tensor) -> Tensor:
        if t not in self.saved:
            with open_blocks().graphs[self._depth]:
                self.saved[t] = popxl.graph_input(name=key, **t.spec)
        return self.saved[t]


_current: ContextVar[_GradientTrace | None] = ContextVar("popxl_addons_gradient_trace", default=None)


def _trace_of(module: Module, action: str) -> _GradientTrace:
    trace = _current.get()
    if trace is None or trace.module is not module:
        raise Exception(f"{type(module).__name__} can {action} only in build_grad")
    return trace


class PerModule:
    """An attribute that is a window on its module's current trace. A module may assign over it."""

    def __init__(self, window: Callable[[Module], Any]) -> None:
        self._window = window

    def __get__(self, module: Module | None, owner: type | None = None) -> Any:
        return self if module is None else self._window(module)


class Aux:
    """`self.aux`: the values that `build` hands to `build_grad`."""

    def __init__(self, module: Module) -> None:
        self._module = module

    @names_user_line
    def __setitem__(self, key: str, value: Any) -> None:
        record, trace = current_recording(), _current.get()
        if trace is not None and trace.module is self._module:
            raise Exception("aux is set in build, and only read in build_grad")
        if record is not None and record.root is self._module:  # an inlined module has no gradient of its own
            record.aux[key] = value

    def __contains__(self, key: str) -> bool:
        return key in _trace_of(self._module, "read aux").forward.aux

    @names_user_line
    def __getitem__(self, key: str) -> Any:
        trace = _trace_of(self._module, "read aux")
        if key not in trace.forward.aux:
            raise KeyError(f"build saved no {key!r} in aux, only {list(trace.forward.aux)}")
        value = trace.forward.aux[key]
        return trace.input_for(str(key), value) if isinstance(value, Tensor) else value


class VariableGradients:
    """`self.var_grad`: the gradients that `build_grad` gives for the variables, by name."""

    def __init__(self, module: Module) -> None:
        self._module = module

    @names_user_line
    def __setitem__(self, name: str, gradient: Tensor) -> None:
        trace = _trace_of(self._module, "set var_grad")
        if not isinstance(gradient, Tensor):
            raise not_a_tensor(f"the gradient of {name!r} must be a tensor", gradient)
        variables = trace.forward.args
        if name not in variables or not isinstance(variables[name], Tensor):
            raise KeyError(f"there is no variable {name!r}, only {variables.keys_flat()}")
        _check_shape(variables[name], gradient)
        trace.variable_gradients[variables[name]] = gradient

    @names_user_line
    def __getitem__(self, name: str) -> Tensor:
        trace = _trace_of(self._module, "read var_grad")
        return trace.variable_gradients[trace.forward.args[name]]


def _check_shape(t: Tensor, gradient: Tensor) -> None:
    if gradient.shape != t.shape:
        raise ValueError(
            f"build_grad gave {t.name}, of shape {t.shape}, a gradient of shape {gradient.shape}"
        )


def _listed(
    given: Iterable[Tensor] | None, default: Iterable[Tensor], allowed: set[Tensor], what: str
) -> list[Tensor]:
    if given is None:
        return list(default)
    listed = [given] if isinstance(given, Tensor) else list(given)
    if len(set(listed)) < len(listed):
        raise ValueError(f"a tensor is listed twice among the {what}")
    for t in listed:
        if t not in allowed:
            raise ValueError(f"{t!r} is not one of the graph's {what}")
    return listed


def gradient_graph(
    module: Module,
    forward: GraphWithNamedArgs,
    grads_provided: Iterable[Tensor] | None,
    grads_required: Iterable[Tensor] | None,
) -> GraphWithNamedArgs:
    """Trace `build_grad`. If it fails, the forward graph is left as it was."""
    graph = forward.graph
    for parameter in signature_of(module.build_grad).parameters.values():
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise TypeError(
                f"build_grad must have one positional parameter for each gradient, "
                f"but `{parameter.name}` is {parameter.kind.description}"
            )
    provided = _listed(grads_provided, forward._own_outputs, set(graph.outputs), "outputs")
    required = _listed(grads_required, graph.inputs, set(graph.inputs), "inputs")
    saved = [value for value in forward.aux.values() if isinstance(value, Tensor)]
    for t in saved:
        if t not in graph:
            raise ValueError(f"aux holds {t.name}, which is not a tensor of {graph.name}")
    trace = _GradientTrace(module, forward)
    with assigned(_current, trace), recording(module):
        gradient = graph.ir.create_graph(module.build_grad, *(t.spec for t in provided))
    try:
        differentiated = _add_variable_gradients(trace, gradient, required)
    except Exception:
        editing.erase_graph(gradient)
        raise
    appended = set(graph.outputs[len(forward._own_outputs) :])
    for t in saved:
        if t not in appended:
            graph.add_output(t)
    inputs = [*map(ExpectedConnection.gradient_of, provided), *map(ExpectedConnection.value_of, trace.saved)]
    info = GradGraphInfo.create(gradient, graph, inputs, map(ExpectedConnection.gradient_of, differentiated))
    return GraphWithNamedArgs(gradient, grad_graph_info=info)


def _add_variable_gradients(
    trace: _GradientTrace, gradient: popxl.Graph, required: list[Tensor]
) -> list[Tensor]:
    """Complete the gradient graph's outputs, and return the forward input behind each."""
    names = {t: name for name, t in trace.forward.args.to_dict().items()}
    others, variables = [t for t in required if t not in names], [t for t in required if t in names]
    owner = f"{type(trace.module).__name__}.build_grad"
    if len(gradient.outputs) != len(others):
        raise Exception(
            f"{owner} returned {len(gradient.outputs)} gradients, but {len(others)} are required: those of "
            f"{[t.name for t in others]}. The variables' gradients go in self.var_grad"
        )
    if missing := [names[t] for t in variables if t not in trace.variable_gradients]:
        raise Exception(f"{owner} did not set self.var_grad for {missing}")
    for t, returned in zip(others, gradient.outputs, strict=True):
        _check_shape(t, returned)
    gradient.add_outputs([trace.variable_gradients[t] for t in variables])
    return others + variables
