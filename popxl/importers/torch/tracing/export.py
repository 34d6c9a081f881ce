"""Traces a module to a graph of ATen ops that has no writes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from popxl.errors import CoreError
from popxl.extending import user_line
from popxl.importers.torch.front_end import FrontEnd
from popxl.importers.torch.pytrees import Nesting
from popxl.importers.torch.source_lines import error_line, summary
from popxl.importers.torch.tracing.exported import WEIGHT_KINDS, Exported, Results, weights_of
from popxl.importers.torch.tracing.fingerprints import Fingerprints, OpCounter
from popxl.importers.torch.tracing.interception import Interception
from popxl.importers.torch.tracing.lean_import import defer_networkx
from popxl.importers.torch.tracing.python_state import Snapshot
from popxl.importers.torch.tracing.simple_writes import remove_simple_writes
from popxl.importers.torch.tracing.state_probes import state_affecting_result
from popxl.importers.torch.tracing.trace_editor import TraceEditor
from popxl.tensor import Tensor, TensorSpec
from popxl.utils import Array

_SCALARS = (type(None), bool, int, float, str)


def to_torch(array: Array) -> Any:
    """A copy of an array as a torch tensor."""
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.dtype.name == "bfloat16":  # which `from_numpy` refuses
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _example(value: Any) -> Any:
    """A new tensor, since export treats a tensor that is passed twice as one input. It reads no value."""
    if isinstance(value, Tensor | TensorSpec):
        return torch.empty(value.shape, dtype=value.dtype.as_torch())
    if isinstance(value, np.ndarray):
        return to_torch(value)
    if isinstance(value, torch.Tensor):
        copy = torch.empty_like(value.detach(), memory_format=torch.contiguous_format)
        return copy.requires_grad_(value.requires_grad and value.is_leaf)
    return value


def _arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping) and not isinstance(inputs, TensorSpec):
        inputs, kwargs = (), {**inputs, **(kwargs or {})}
    args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    examples: tuple[tuple[Any, ...], dict[str, Any]] = pytree.tree_map(
        _example, (args, dict(kwargs or {})), is_leaf=lambda value: isinstance(value, TensorSpec)
    )
    return examples


class _Trace:
    """Calls a module while it is being exported, and keeps what the exported program does not record."""

    results: Results

    def __init__(self, module: Any, arguments: Nesting, front_end: FrontEnd) -> None:
        self._arguments, self._originals, self._front_end = arguments, weights_of(module), front_end
        self._fingerprints = Fingerprints()
        self._counter = OpCounter() if front_end.calls_once else self._fingerprints
        self.dropped: set[str] = set()
        self.state: list[str] = []
        self.snapshots: tuple[Snapshot, Snapshot] | None = None

    def __call__(self, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        editor, start = TraceEditor(lambda: self._counter.ops_run), Snapshot(module)
        first = weights_of(module, with_ties=True)
        self._types = {name: first[name] for name in self._originals}

        def call_again() -> Hashable:
            _reset_weights(module, first)
            return self._call(module, tuple(map(_example, inputs)), editor)[1]()

        types = [(t.shape, t.dtype) for t in inputs]
        try:
            with editor.recording(self._front_end):
                self.results, fingerprint = self._call(module, inputs, editor)
            if types != [(t.shape, t.dtype) for t in inputs]:
                raise NotImplementedError("it changes the shape of an input in place")
            if self._front_end.calls_once:
                self.snapshots = start, Snapshot(module)
            else:
                with editor.discarding():
                    self.state = state_affecting_result(module, start, fingerprint(), call_again)
            if self._fingerprints.repeats_draws:
                raise NotImplementedError(
                    "it seeds a generator to repeat random numbers, which a graph would draw anew. "
                    "Draw them once, and keep them in a buffer"
                )
        finally:
            start.restore()
            self._fingerprints.restore_generators()
        return _tensors_in(self.results)

    def _call(
        self, module: Any, inputs: tuple[Any, ...], editor: TraceEditor
    ) -> tuple[Results, Callable[[], Hashable]]:
        """The results of a call, and a function for their fingerprint."""
        weights = weights_of(module, with_ties=True)
        named = {
            name: weights[name] for name, t in self._types.items() if _has_same_type(weights.get(name), t)
        }
        interception = Interception(editor, {self._originals[name]: t for name, t in named.items()})
        self._fingerprints.start_call({str(index): t for index, t in enumerate(inputs)}, named)
        args, kwargs = self._arguments.filled(inputs)
        with self._counter, interception.active():
            self._register_hooks(named)
            with self._front_end.tracing(editor):
                outputs = _with_known_types(self._front_end.call(module, args, kwargs), self.dropped)
                after = weights_of(module, with_ties=True)
                assigned = _assigned(named, weights, after, interception.reassigned)
                outputs, assigned = pytree.tree_map_only(torch.Tensor, torch.clone, (outputs, assigned))
                interception.reassigned.clear()
                gradients = interception.custom_backwards.traced()
        for name, t in weights_of(module, with_ties=True).items():
            if name in named and (t is not after.get(name) or t in interception.reassigned):
                gradients = dict.fromkeys(
                    gradients, f"backward code assigns to {name}, which a gradient cannot do"
                )
        results = Results(outputs, assigned, gradients)
        kept = {name: after[name] for name, t in named.items() if _has_same_type(after.get(name), t)}
        return results, lambda: self._fingerprints.of((outputs, gradients, inputs), kept)

    def _register_hooks(self, weights: Mapping[str, Any]) -> None:
        """Export puts fake tensors in the place of the weights, without their hooks."""
        for name, t in weights.items():
            with torch._C.DisableTorchFunction():  # which would ask the fake tensor
                original = self._originals[name]
                hooks, late_hooks = original._backward_hooks, original._post_accumulate_grad_hooks
            for hook in (hooks or {}).values():
                t.register_hook(hook)
            for hook in (late_hooks or {}).values():
                t.register_post_accumulate_grad_hook(hook)


def _has_same_type(new: Any, old: Any) -> bool:
    """A weight that is given another shape or dtype is no longer that weight, but Python state."""
    return new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)


def _assigned(
    named: dict[str, Any], before: dict[str, Any], after: dict[str, Any], reassigned: set[Any]
) -> dict[str, Any]:
    """The new value of each of the named weights that has one. `before` and `after` have all their names."""
    first_names, assigned = {t: name for name, t in named.items()}, {}
    for name, old in before.items():
        if old not in first_names or (new := after.get(name)) is None:
            continue
        if new is not after.get(first_names[old]):
            raise NotImplementedError(
                f"{name} is tied to {first_names[old]}, but only one is assigned. Use copy_"
            )
        if (new is not old or old in reassigned) and _has_same_type(new, old):
            assigned[first_names[old]] = new
    return assigned


def _reset_weights(module: Any, first: dict[str, Any]) -> None:
    """Make the weights leaves again, as at each call of a graph: with no autograd history, and not views."""
    renewed: dict[Any, Any] = {}
    for name, t in weights_of(module, with_ties=True).items():
        if (
            name in first
            and _has_same_type(t, first[name])
            and (t is not first[name] or t.grad_fn is not None)
        ):
            new = torch.empty_like(first[name], requires_grad=t.requires_grad and t.is_leaf)
            _set_weight(module, name, renewed.setdefault(t, new))


def _set_weight(module: Any, name: str, t: Any) -> None:
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    (owner._parameters if attribute in owner._parameters else owner._buffers)[attribute] = t


@contextlib.contextmanager
def _standing_in(module: Any, stand_ins: Mapping[Any, Any]) -> Iterator[None]:
    """A block in which the module has another tensor in the place of some weights."""
    changed = {name: t for name, t in weights_of(module, with_ties=True).items() if stand_ins[t] is not t}
    try:
        for name, t in changed.items():
            _set_weight(module, name, stand_ins[t])
        yield
    finally:
        for name, t in changed.items():
            _set_weight(module, name, t)


class _Flattened(torch.nn.Module):  # type: ignore[misc]
    """A module that takes and returns tensors alone, so that export need not know the types around them."""

    def __init__(self, module: Any, trace: _Trace) -> None:
        super().__init__()
        self.module, self.trace = module, trace.__call__  # export would undo the changes to an object

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return self.trace(self.module, tensors)


def _tensors_in(value: Any) -> tuple[Any, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _with_known_types(returned: Any, dropped: set[str]) -> Any:
    """A result with a dict for each unknown dataclass, and None for each other unknown object."""

    def known(leaf: Any) -> Any:
        if isinstance(leaf, (torch.Tensor, *_SCALARS)):
            return leaf
        if dataclasses.is_dataclass(leaf):
            return _with_known_types(
                {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}, dropped
            )
        dropped.add(type(leaf).__name__)
        return None

    return pytree.tree_map(known, returned)


def export(
    module: Any,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None,
    front_end: FrontEnd,
    stand_ins: Mapping[Any, Any],
) -> Exported:
    """Trace a module, with the given tensor in the place of each weight. Composite ops such as `linear` stay whole."""
    args, kwargs = _arguments(example_inputs, example_kwargs)
    title = type(module).__name__
    named = front_end.named_arguments(module, args, kwargs)
    kwargs = {name: kwargs[name] for name in sorted(kwargs, key=list(named).index)}
    trace, start = _Trace(module, Nesting((args, kwargs)), front_end), Snapshot(module)
    defer_networkx()
    try:
        with warnings.catch_warnings(), torch.enable_grad(), _without_causal_mask_check(), _autocast_inline():
            warnings.filterwarnings("ignore", r".*(_flat_weights|LeafSpec)")  # about torch's own code
            with _standing_in(module, stand_ins):
                program = torch.export.export(
                    _Flattened(module, trace), _tensors_in((args, kwargs)), strict=False
                )
            _untie(program)
            front_end.edit_calls(program.graph_module)
            if not remove_simple_writes(program):
                with _listing_ops_once():
                    program = program.run_decompositions(_early_decompositions(program))
    except Exception as error:
        refusal = CoreError(f"torch.export cannot trace {title}: {summary(error)}")
        vars(refusal)["source"] = error_line(error)
        raise refusal from error
    finally:
        start.restore()  # export leaves copies in place of a module's lists and dicts
    if trace.snapshots:
        front_end.keep_state(start, *trace.snapshots)
    if trace.state:
        raise CoreError(
            f"what {title} computes depends on Python state that it changes: {', '.join(trace.state[:5])}. A graph "
            "would repeat the first call. Keep state in buffers of a fixed shape and dtype (register_buffer), and "
            "draw random numbers with torch"
        )
    if trace.dropped:
        dropped = ", ".join(sorted(trace.dropped))
        message = f"the {dropped} that {title} returns is not made of tensors, so it is left out"
        warnings.warn_explicit(message, UserWarning, *user_line())
    return Exported(program, module, Nesting(named), trace.results)


def _without_causal_mask_check() -> Any:
    """With no `is_causal`, nn.Transformer reads its mask's values, only to choose a faster kernel."""
    return mock.patch.object(
        torch.nn.modules.transformer,
        "_detect_is_causal_mask",
        lambda mask, is_causal=None, size=None: is_causal is True,
        create=True,
    )


def _autocast_inline() -> Any:
    """Export would make an autocast block one node, and its ops would lose their submodules and lines."""
    return mock.patch(
        "torch._export.passes.replace_autocast_with_hop_pass.replace_autocast_with_hop_pass",
        lambda graph_module, signature: (graph_module, signature),
    )


def _listing_ops_once() -> Any:
    """PyTorch would look up all its composite ops again for each namespace, which is most of a small model's time."""
    owner, name = torch._export.utils, "_materialize_cpp_cia_ops"
    return mock.patch.object(owner, name, functools.cache(getattr(owner, name, lambda: None)), create=True)


def _untie(program: Any) -> None:
    """A tied weight is an input under each name, and only one is used. Export cannot write to it unless they differ."""
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    for node, spec in inputs:
        for table in (program.state_dict, program.constants):
            if not node.users and spec.kind in WEIGHT_KINDS and spec.target in table:
                t = table[spec.target]
                spare = torch.empty_like(t)
                is_parameter = isinstance(t, torch.nn.Parameter)
                table[spec.target] = torch.nn.Parameter(spare, t.requires_grad) if is_parameter else spare


def _early_decompositions(program: Any) -> dict[Any, Any]:
    """Left whole, instance_norm would hide its writes to the running statistics."""
    op = torch.ops.aten.instance_norm.default
    is_used = program.graph.find_nodes(op="call_function", target=op)
    return {op: torch.export.default_decompositions()[op]} if is_used else {}
