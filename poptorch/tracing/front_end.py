"""Has the PyTorch importer trace a model by PopTorch's rules."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn.modules import module as modules

import popxl
from poptorch.errors import Error, as_poptorch_errors
from poptorch.tracing.hooks import compile_hooks
from poptorch.tracing.host_tensors import HostTensors
from poptorch.tracing.inference import switch_off_dropout
from poptorch.tracing.losses import final_loss
from poptorch.tracing.mode import NEEDS_VALUE, VALUE_ERRORS, PopTorchMode
from poptorch.tracing.placement import Placer, place_remaining, scopes_of
from poptorch.tracing.state import Placement, TraceState
from poptorch.tracing.types import narrowed_dtype
from popxl.extending import SourceLine, collector_paused, user_line
from popxl.importers import ImportedModel
from popxl.importers.torch.converters.registry import dtype_of
from popxl.importers.torch.front_end import FrontEnd, Place
from popxl.importers.torch.source_lines import annotate, error_line, line_of, note_of
from popxl.importers.torch.tracing.exported import Exported, weights_of
from popxl.importers.torch.tracing.python_state import Snapshot
from popxl.importers.torch.translation.model_graph import ModuleTrace, check_module
from popxl.importers.torch.translation.model_translator import module_paths
from popxl.tensor import DeferredData

Call = Callable[[Any, list[Any]], Sequence[Any]]

_LOSS = "loss:0"


@dataclasses.dataclass
class Traced:
    """One micro-batch of a model.

    Attributes:
        model: Each of its ops has an IPU and a stage. It has no copies between IPUs, and none of the weights' data.
        outputs: The names of the results of `call`, in order.
        loss: In training, the name of the output to minimise.
        tensors: What the ops compute, by names such as "encoder/fc1/linear:0".
        overlapped_inputs: The inputs that are marked for overlapped transfers.
        overlapped_outputs: The same for outputs.
        undo: Undoes what `forward` did to Python state.
    """

    model: ImportedModel
    outputs: list[str]
    loss: str | None
    tensors: dict[str, popxl.Tensor]
    undo: Callable[[], None]
    overlapped_inputs: set[str] = dataclasses.field(default_factory=set)
    overlapped_outputs: set[str] = dataclasses.field(default_factory=set)


class Tracer:
    """Traces a model the first time that it is called. Later calls convert that trace again, into another Ir."""

    def __init__(self) -> None:
        self._front_end: _PopTorch | None = None
        self._trace: ModuleTrace | None = None
        self._is_rearranged = False

    def __call__(
        self, module: Any, call: Call, inputs: Mapping[str, Any], options: Any, training: bool, ir: popxl.Ir
    ) -> Traced:
        """Trace `call(module, tensors)`, which returns a list of tensors, on tensors of the types of `inputs`."""
        examples = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in inputs.items()}
        hooks = compile_hooks() if self._trace is None else contextlib.nullcontext()
        with hooks, as_poptorch_errors(), _quiet_fake_tensors(), collector_paused():
            try:
                check_module(module)
            except (TypeError, ValueError) as error:
                raise Error(str(error)) from None
            front_end = self._front_end = self._front_end or _PopTorch(module, call, options, training)
            try:
                self._module, self._trace = (
                    module,
                    self._trace or ModuleTrace(module, (), examples, front_end),
                )
                front_end.start_conversion()
                return front_end.traced(self._trace.convert(front_end, ir))
            except BaseException:
                front_end.undo()
                if front_end.failure is None:
                    raise
                failure = front_end.failure
        raise failure  # outside the `except`, so that export's wrappers are not shown as its context

    @property
    def callers(self) -> Mapping[popxl.Op, Sequence[str]]:
        """For the ops of the last conversion, the submodules that were being called."""
        return self._trace.callers if self._trace else {}

    def begin_blocks(self, ipus: Mapping[str, int]) -> None:
        """Make a trace that had no blocks what it would be with a `BeginBlock` on each of these submodules."""
        assert self._trace is not None
        starts = {self._module.get_submodule(path): ipu for path, ipu in ipus.items()}
        by_path = {p: starts[m] for p, m in self._module.named_modules(remove_duplicate=False) if m in starts}
        placement, before = Placement(0, 0), list[str]()
        for node in (node for node in self._trace.exported.graph.nodes if note_of(node)):
            if not self._is_rearranged and note_of(node).placement != placement:
                raise Error(
                    "`forward` opens blocks of its own. Take them out to have a split proposed", line_of(node)
                )
            if not node.meta.get("is_functional_regenerated"):
                paths = module_paths(node)
                for path in (path for path in paths if path in by_path and path not in before):
                    placement = Placement(placement.stage + 1, by_path[path])
                before = paths
            annotate(node, line_of(node), note_of(node)._replace(placement=placement))
        self._is_rearranged = True

    def undo(self) -> None:
        """Leave the module as it was before the trace."""
        if self._front_end is not None:
            self._front_end.undo()


@contextlib.contextmanager
def _quiet_fake_tensors() -> Iterator[None]:
    """They log each call that they refuse, even if it is then mended, and each shape that they cannot tell."""
    tensors, shapes = map(logging.getLogger, (FakeTensor.__module__, "torch.fx.experimental.symbolic_shapes"))
    with mock.patch.object(tensors, "disabled", True), mock.patch.object(shapes, "disabled", True):
        yield


@contextlib.contextmanager
def _relaxed_checks() -> Iterator[None]:
    """A distribution would read its arguments' values, and a recurrent layer would refuse mixed floats."""
    check = torch.nn.RNNBase.check_input

    def check_input(layer: Any, t: Any, sizes: Any) -> None:
        check(layer, t.to(layer.weight_ih_l0.dtype) if t.is_floating_point() else t, sizes)

    with (
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
        mock.patch.object(torch.nn.RNNBase, "check_input", check_input),
    ):
        yield


@contextlib.contextmanager
def _fixed_weights(module: Any) -> Iterator[None]:
    """Raise if the block rebinds or deletes a parameter or a buffer."""
    before = weights_of(module, with_ties=True)
    lines: dict[str, SourceLine] = {}

    def note_line(_: Any, attribute: str, __: Any) -> None:
        lines[attribute] = user_line()

    with (
        modules.register_module_buffer_registration_hook(note_line),
        modules.register_module_parameter_registration_hook(note_line),
    ):
        yield
    after = weights_of(module, with_ties=True)
    for name in (name for name, t in before.items() if after.get(name) is not t):
        raise Error(
            f"`forward` {'rebinds' if name in after else 'deletes'} {name}, but parameters and buffers can only be "
            "changed in place, as with `+=` or `copy_`",
            lines.get(name.rpartition(".")[2]),
        )


class _PopTorch(FrontEnd):
    """One trace.

    Attributes:
        failure: What the model's own call raised, if anything.
    """

    calls_once = True

    def __init__(self, module: Any, call: Call, options: Any, training: bool) -> None:
        self._call, self._options, self._training = call, options, training
        self._host = HostTensors(weights_of(module).values())
        self._parameter_names = {name for name, _ in module.named_parameters()}
        self._state: TraceState | None = None
        self._is_calling, self._without_data = False, FakeTensorMode()
        self._snapshots: tuple[Snapshot, Snapshot, Snapshot] | None = None
        self.failure: Exception | None = None

    def start_conversion(self) -> None:
        """Forget the places and names of any earlier one."""
        self._placer, self._name_counts = Placer(), collections.Counter[str]()
        self._named: dict[popxl.Tensor, str] = {}

    def traced_weight(self, name: str, t: Any) -> Any:
        with torch._C.DisableTorchFunction():
            is_plain = type(t) in (torch.Tensor, torch.nn.Parameter)
            if is_plain and t.is_cpu and t.dtype is narrowed_dtype(t.dtype):
                return t
            shape, dtype, requires_grad = t.shape, narrowed_dtype(t.dtype), t.requires_grad
        with self._without_data:
            spare = torch.empty(shape, dtype=dtype)
            return torch.nn.Parameter(spare, requires_grad) if isinstance(t, torch.nn.Parameter) else spare

    def named_arguments(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs

    @contextlib.contextmanager
    def tracing(self, editor: Any) -> Iterator[None]:
        self._state = TraceState(editor, self._options, self._training)
        with self._state.active(), PopTorchMode(editor, self._host), _relaxed_checks():
            yield

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        assert self._state is not None
        self._is_calling = True
        try:
            with _fixed_weights(module):
                results = self._call(module, list(kwargs.values()))
        except VALUE_ERRORS as error:
            self.failure = Error(NEEDS_VALUE, error_line(error))
            raise self.failure from None
        except Exception as error:
            self.failure = error
            raise
        finally:
            self._is_calling = False
        self._outputs = [f"output:{index}" for index in range(len(results))]
        # A loss need not be returned, and export drops what is not.
        marks = {f"mark:{index}": t for index, (t, _) in enumerate(self._state.losses) if self._training}
        return dict(zip(self._outputs, results, strict=True)) | marks

    def line(self) -> SourceLine:
        return user_line()

    def note(self) -> Any:
        return self._state.annotations if self._state and self._is_calling else None

    def edit_calls(self, graph_module: Any) -> None:
        if not self._training:
            switch_off_dropout(graph_module.graph)
            graph_module.recompile()

    def keep_state(self, present: Snapshot, before: Snapshot, after: Snapshot) -> None:
        self._snapshots = present, before, after

    def edit_exported(self, exported: Exported) -> None:
        assert self._state is not None
        count = len(self._outputs)
        results, marks = exported.output_nodes[:count], exported.output_nodes[count:]
        outputs = dict(zip(self._outputs, results, strict=True))
        if self._training:
            outputs[_LOSS] = final_loss(marks, [line for _, line in self._state.losses], results)
        exported.set_outputs(outputs)
        self._parameters = {
            node: name for node, name in exported.weight_nodes.items() if name in self._parameter_names
        }

    def scopes(self, node: Any, path: str) -> Sequence[str]:
        return scopes_of(note_of(node), path if self._options._module_namescope_enabled else "")

    def place(self, node: Any, operands: Sequence[Any], paths: Sequence[str]) -> Place:
        stage, ipu = self._placer.placement(node, operands)
        return Place(ipu, stage)

    def inner_ipu(self, node: Any, outer: int) -> int:
        return self._placer.inner_ipu(node, outer, self._options._execution_strategy.is_pipelined)

    def converted(
        self, node: Any, operands: Sequence[Any], place: Place, value: Any, ops: Sequence[Any]
    ) -> None:
        if isinstance(value, popxl.Tensor | list | tuple) and (ops or operands):
            self._placer.record(node, operands, Placement(place.stage or 0, place.ipu), bool(ops))
        if isinstance(value, popxl.Tensor):
            self._name(node, value)

    def _name(self, node: Any, t: popxl.Tensor) -> None:
        if t.producer is not None and t not in self._named:
            origin = node.args[0] if node.target is operator.getitem else node
            kind = origin.target.__name__.partition(".")[0].strip("_")
            name = "/".join([*t.producer.name_scopes, kind])
            self._named[t] = f"{name}:{self._name_counts[name]}"
            self._name_counts[name] += 1

    def weight_data(self, t: Any) -> Any:
        return DeferredData(t.shape, dtype_of(narrowed_dtype(t.dtype)), t.detach)

    def seed_data(self, ir: popxl.Ir) -> Any:
        return popxl.create_seeds(0)  # the trainer has its own

    def finish(self, model: ImportedModel) -> None:
        if self._options._execution_strategy.is_pipelined:
            self._placer.check_pipeline(self._parameters)
        place_remaining(model.graph)

    def traced(self, model: ImportedModel) -> Traced:
        """The result of a trace that has succeeded. The module gets what `forward` did to it, but no fake tensor."""
        assert self._snapshots is not None and self._state is not None
        # A cached constant, such as a table of positions, usually goes with a note of its size.
        _, before, after = self._snapshots
        self._host.warn_of_rebinding(after.replaced())
        after.redo(before, lambda t: isinstance(t, FakeTensor), self._state.editor.is_constant)
        tensors = {name: t for t, name in self._named.items()}
        undo = functools.partial(_undo, self._snapshots[0], self._host)  # which does not keep the trace
        traced = Traced(model, self._outputs, _LOSS if self._training else None, tensors, undo)
        for finisher in self._state.finishers:
            finisher(traced)
        return traced

    def undo(self) -> None:
        """Leave the module as it was before the trace."""
        _undo(self._snapshots[0] if self._snapshots else None, self._host)


def _undo(start: Snapshot | None, host: HostTensors) -> None:
    if start is not None:
        start.restore()
    host.undo_writes()
