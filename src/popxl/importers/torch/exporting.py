"""Traces a module to a graph of ATen ops that has no writes."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from popxl.errors import CoreError
from popxl.extending import SourceLine, signature_of, user_line
from popxl.tensor import Tensor, TensorSpec

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_TENSOR = object()
_PLAIN = (type(None), bool, int, float, str)


class Nesting:
    """How tensors sit among the other values of nested tuples, lists and dicts."""

    def __init__(self, value: Any) -> None:
        leaves, self._spec = pytree.tree_flatten_with_path(value)
        self._leaves = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for _, leaf in leaves]
        self.paths = [_dotted(path) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.fixed = {_dotted(path): leaf for path, leaf in leaves if not isinstance(leaf, torch.Tensor)}

    def filled(self, tensors: Iterable[Any]) -> Any:
        """The value, with the first of these in place of its tensors."""
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _TENSOR else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._spec)


def leaves_by_path(value: Any) -> dict[str, Any]:
    """What nested tuples, lists and dicts hold, by paths such as "state.0"."""
    return {_dotted(path): leaf for path, leaf in pytree.tree_flatten_with_path(value)[0]}


def _dotted(path: Any) -> str:
    return ".".join(str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", key)))) for key in path)


class Exported(NamedTuple):
    """A traced module. The program's own inputs and outputs are the tensors of the two nestings, in order."""

    program: Any
    inputs: Nesting
    outputs: Nesting


def frames_of(node: Any) -> list[SourceLine]:
    """The lines of the `forward` methods that made a node, outermost first."""
    return [SourceLine(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def by_parameter(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by the name that `forward` has for each, in its order."""
    try:
        bound = signature_of(module.forward).bind_partial(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"the arguments do not fit {type(module).__name__}.forward: {error}") from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_keywords = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named.update(value if is_keywords else {name: value})
    return named


def _example(value: Any) -> Any:
    """A tensor of its own, since export takes a tensor that is passed twice for one input."""
    if isinstance(value, Tensor | TensorSpec):
        return torch.zeros(value.shape, dtype=value.dtype.as_torch())
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, torch.Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


def _arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping) and not isinstance(inputs, TensorSpec):
        inputs, kwargs = (), {**inputs, **(kwargs or {})}
    args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    examples: tuple[tuple[Any, ...], dict[str, Any]] = pytree.tree_map(
        _example, (args, dict(kwargs or {})), is_leaf=lambda value: isinstance(value, TensorSpec)
    )
    return examples


class _Flattened(torch.nn.Module):  # type: ignore[misc]
    """A module that takes and returns tensors alone, so that export need not know the types around them."""

    def __init__(self, module: Any, arguments: Nesting) -> None:
        super().__init__()
        self.module = module
        outputs: list[Nesting] = []
        dropped: set[str] = set()
        # Export undoes changes to a module's attributes, so the findings are kept outside them.
        self.findings: Callable[[], tuple[Nesting, list[Nesting], set[str]]] = lambda: (
            arguments,
            outputs,
            dropped,
        )

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        arguments, outputs, dropped = self.findings()
        args, kwargs = arguments.filled(tensors)
        returned = _plain(self.module(*args, **kwargs), dropped)
        outputs.append(Nesting(returned))
        return _tensors_in(returned)


def _tensors_in(value: Any) -> tuple[Any, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _plain(returned: Any, dropped: set[str]) -> Any:
    """A result with a dict for each unknown dataclass, and None for each other unknown object."""

    def known(leaf: Any) -> Any:
        if isinstance(leaf, (torch.Tensor, *_PLAIN)):
            return leaf
        if dataclasses.is_dataclass(leaf):
            return _plain(
                {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}, dropped
            )
        dropped.add(type(leaf).__name__)
        return None

    return pytree.tree_map(known, returned)


def own_path(path: str) -> str:
    """The path of a submodule or weight within the user's module, given that within the traced one."""
    return path.partition(".")[2]


def export(module: Any, example_inputs: Any, example_kwargs: Mapping[str, Any] | None) -> Exported:
    """Trace a module. Composite ops such as `linear` stay whole."""
    args, kwargs = _arguments(example_inputs, example_kwargs)
    title = type(module).__name__
    named = by_parameter(module, args, kwargs)
    kwargs = {name: kwargs[name] for name in sorted(kwargs, key=list(named).index)}
    flattened = _Flattened(module, Nesting((args, kwargs)))
    try:
        with warnings.catch_warnings(), torch.enable_grad(), _trusting_causal_hints():
            warnings.filterwarnings("ignore", r".*(_flat_weights|LeafSpec)")  # about torch's own code
            program = torch.export.export(flattened, _tensors_in((args, kwargs)), strict=False)
            _detach_under_no_grad(program.graph_module)
            program = program.run_decompositions(_opened_early(program))
    except Exception as error:
        raise CoreError(f"torch.export cannot trace {title}: {_summary(error)}") from error
    _, outputs, dropped = flattened.findings()
    if dropped:
        _warn(
            f"the {', '.join(sorted(dropped))} that {title} returns is not made of tensors, so it is left out"
        )
    for function in _custom_functions(program):
        _warn(f"{function.__name__}.backward is not imported: autodiff differentiates its forward instead")
    return Exported(program, Nesting(named), outputs[-1])


def _trusting_causal_hints() -> Any:
    """With no `is_causal`, nn.Transformer reads its mask to pick a faster road to the same result."""
    return mock.patch.object(
        torch.nn.modules.transformer,
        "_detect_is_causal_mask",
        lambda mask, is_causal=None, size=None: is_causal is True,
        create=True,
    )


def _opened_early(program: Any) -> dict[Any, Any]:
    """Left whole, instance_norm would hide its writes to the running statistics."""
    op = torch.ops.aten.instance_norm.default
    is_used = any(node.target is op for node in _all_nodes(program.graph_module))
    return {op: torch.export.default_decompositions()[op]} if is_used else {}


def _all_nodes(root: Any) -> list[Any]:
    return [node for m in root.modules() if isinstance(m, torch.fx.GraphModule) for node in m.graph.nodes]


def _warn(message: str) -> None:
    warnings.warn_explicit(message, UserWarning, *user_line())


def is_torch_file(file: str) -> bool:
    """Whether a source file is part of PyTorch or of the tracing, rather than of a model."""
    return file.startswith(("<", torch.__path__[0] + os.sep, os.path.dirname(__file__) + os.sep))


def _summary(error: BaseException) -> str:
    """The gist of an error from tracing, and the model's line."""
    gist = str(error).strip().partition("\n")[0]
    if "DataDependent" in type(error).__name__:
        gist = "its control flow or a shape depends on a tensor's values. Use torch.where or torch.cond"
    frames = traceback.extract_tb(error.__traceback__)
    layers = os.path.dirname(torch.nn.modules.__file__)
    own = [f for f in frames if not is_torch_file(f.filename)]
    in_layers = [f for f in frames if f.filename.startswith(layers) and f.name == "forward"]
    shown = sorted(own[-1:] + in_layers[-1:], key=frames.index)
    return gist + "".join(f"\n  in {f.name} at {f.filename}:{f.lineno}: {f.line}" for f in shown)


def _detach_under_no_grad(root: Any) -> None:
    """Removing writes also removes `no_grad` blocks, so detach what each block reads."""
    for node in _all_nodes(root):
        if node.target is not torch.ops.higher_order.wrap_with_set_grad_enabled or node.args[0]:
            continue
        block = getattr(node.graph.owning_module, node.args[1].target)
        operands = block.graph.find_nodes(op="placeholder")
        for operand in operands:
            if isinstance(operand.meta.get("val"), torch.Tensor):
                readers = [user for user in operand.users if not _writes(user, operand)]
                with block.graph.inserting_after(operands[-1]):
                    detached = block.graph.call_function(torch.ops.aten.detach.default, (operand,))
                detached.meta.update(readers[0].meta if readers else {}, val=operand.meta["val"])
                for reader in readers:
                    reader.replace_input_with(operand, detached)
        block.recompile()


def _writes(node: Any, operand: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and node.args[0] is operand


def _subclasses(base: Any) -> Iterator[Any]:
    for derived in base.__subclasses__():
        yield derived
        yield from _subclasses(derived)


def _custom_functions(program: Any) -> list[Any]:
    """The `autograd.Function`s whose `forward` made a node."""
    lines = {frame for node in program.graph.nodes for frame in frames_of(node)}
    found = []
    for function in _subclasses(torch.autograd.Function):
        code = getattr(inspect.unwrap(function.forward), "__code__", None)
        if code is None or "forward" not in vars(function):
            continue
        if any((code.co_filename, line) in lines for *_, line in code.co_lines()):
            found.append(function)
    return found
