"""Traces the Python that a model has autograd call: the `backward` of a Function, and hooks."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointFunction

from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import aten, is_float
from popxl.importers.torch.pytrees import replaced
from popxl.importers.torch.source_lines import summary
from popxl.importers.torch.tracing.trace_editor import TraceEditor

Backward = Callable[[list[Any]], Sequence[Any]]


def _only_floats(gradients: Any, values: Sequence[Any]) -> list[Any]:
    """Of a gradient for each value, those of the float tensors."""
    listed = list(gradients) if isinstance(gradients, tuple | list) else [gradients]
    if len(listed) < len(values) or any(extra is not None for extra in listed[len(values) :]):
        raise ValueError(f"it gave {len(listed)} gradients, not {len(values)}")
    return [gradient for gradient, value in zip(listed, values, strict=False) if is_float(value)]


def _with_nones(gradients: Iterable[Any], values: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients of the float tensors among some values, with None for the rest."""
    remaining = iter(gradients)
    return tuple(next(remaining) if is_float(value) else None for value in values)


class _Untraced(NamedTuple):
    title: str
    results: list[Any]
    backward: Backward


class _Context(torch.autograd.function.FunctionCtx):  # type: ignore[misc]
    """The `ctx` of a Function. Autograd's own would return saved tensors that the trace does not know."""

    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(t if t is None else t.clone() for t in self.to_save)  # `backward` may overwrite them

    saved_variables = saved_tensors


class CustomBackwards:
    """Marks where a call of a model registers backward code, and traces that code once the call is over."""

    def __init__(self, editor: TraceEditor) -> None:
        self._editor = editor
        self._untraced: list[_Untraced] = []
        self._hooks: dict[Any, dict[int, Any]] = {}

    def traced(self) -> dict[int, Sequence[Any] | str]:
        """For each key, the gradient of each source, or why there are none. Inference does not need them."""
        count = len(self._untraced)
        found = {key: self._traced(key) for key in reversed(range(count))}
        for key, nested in enumerate(self._untraced[count:], count):
            found[key] = f"{nested.title} is used in backward code, so it cannot be differentiated"
        return found

    def _traced(self, key: int) -> Sequence[Any] | str:
        start, untraced = self._editor.last(), self._untraced[key]
        try:
            with self._editor.without_side_effects(), torch.enable_grad():
                gradients = untraced.backward(marker_ops.incoming_gradients(untraced.results, key))
                return [gradient if gradient is None else gradient.clone() for gradient in gradients]
        except Exception as error:
            self._editor.erase_after(start)
            return f"{untraced.title} cannot be traced: {summary(error)}"

    def _attach(self, title: str, values: list[Any], sources: list[Any], backward: Backward) -> list[Any]:
        if not values:
            return []
        with torch.enable_grad():
            results: list[Any] = marker_ops.with_backward(values, sources, len(self._untraced))
        self._untraced.append(_Untraced(title, results, backward))
        return results

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a Function, and note its `backward`."""
        if function is CheckpointFunction:
            return args[0](*args[2:])  # recomputing changes no gradient
        ctx = _Context()
        ctx.needs_input_grad = tuple(is_float(t) and torch.is_grad_enabled() for t in args)
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                returned = function.forward(ctx, *args, **kwargs)
            else:
                returned = function.forward(*args, **kwargs)
                function.setup_context(ctx, args, returned)
        if not any(ctx.needs_input_grad):
            return returned
        outputs = returned if isinstance(returned, tuple) else (returned,)

        def has_gradient(t: Any) -> bool:
            return is_float(t) and not any(t is other for other in ctx.non_differentiable)

        def backward(incoming: list[Any]) -> list[Any]:
            zeros = [torch.zeros_like(t) if isinstance(t, torch.Tensor) else None for t in outputs]
            remaining = iter(incoming)
            given = [
                next(remaining) if has_gradient(t) else zero for t, zero in zip(outputs, zeros, strict=True)
            ]
            rule = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
            # PyTorch's decorators, such as `once_differentiable`, would hide the ops from the trace.
            rule = inspect.unwrap(
                rule, stop=lambda f: not f.__globals__.get("__name__", "").startswith("torch.")
            )
            is_boxed = getattr(function, "boxed_grads_call", False)
            return _only_floats(rule(ctx, given) if is_boxed else rule(ctx, *given), args)

        values = list(filter(has_gradient, outputs))
        results = self._attach(
            f"{function.__name__}.backward", values, list(filter(is_float, args)), backward
        )
        made = {id(t): result for t, result in zip(values, results, strict=True)}
        for t in filter(has_gradient, ctx.dirty_tensors):
            made[id(t)] = t.copy_(made[id(t)])
        given = set(map(id, args))
        ctx.to_save = [t if id(t) in given else made.get(id(t), t) for t in ctx.to_save]
        outputs = tuple(replaced(outputs, has_gradient, [made[id(t)] for t in values]))
        return outputs if isinstance(returned, tuple) else outputs[0]

    def register_hook(self, t: Any, hook: Callable[[Any], Any]) -> Any:
        """In place of `Tensor.register_hook`."""
        state = t, t._version  # a tensor is hashed by identity
        if state not in self._hooks:
            hooks = self._hooks[state] = collections.OrderedDict()

            def backward(incoming: list[Any]) -> list[Any]:
                (gradient,) = incoming
                for each in hooks.values():
                    gradient = gradient if (changed := each(gradient)) is None else changed
                return [gradient]

            attach = functools.partial(self._attach, "a tensor's hook", [t], [t], backward)
            self._editor.insert_after(self._editor.last_change(t), [t], attach)
        handle = torch.utils.hooks.RemovableHandle(self._hooks[state])
        self._hooks[state][handle.id] = hook
        return handle

    def hook_module(
        self, module: Any, hooks: list[Any], pre_hooks: list[Any], args: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], Callable[[Any], Any]]:
        """The arguments for a module that has backward hooks, and a function to pass its result through."""
        title = f"a backward hook of {type(module).__name__}"
        inputs = [aten.alias(t) for t in args if is_float(t)]
        start = self._editor.last()

        def finished(result: Any) -> Any:
            outputs = result if isinstance(result, tuple) else (result,)
            values = list(filter(is_float, outputs))
            if not values:
                return result  # PyTorch has warned that it calls no hook

            def at_inputs(incoming: list[Any]) -> list[Any]:
                gradients = _with_nones(incoming, args)
                for hook in hooks:
                    changed = hook(module, gradients, _with_nones(incoming[len(inputs) :], outputs))
                    gradients = gradients if changed is None else changed
                return _only_floats(gradients, args)

            def at_outputs(incoming: list[Any]) -> list[Any]:
                gradients = _with_nones(incoming, outputs)
                for hook in pre_hooks:
                    gradients = gradients if (changed := hook(module, gradients)) is None else changed
                return _only_floats(gradients, outputs) * (2 if dummies else 1)

            def attach() -> list[Any]:
                zeros = [torch.zeros(t.shape, dtype=t.dtype) for t in values]
                return self._attach(title, inputs + zeros, inputs, at_inputs)

            # The hooks also take the outputs' gradients, which reach them as the gradients of these zeros.
            dummies = (
                self._editor.insert_after(start, inputs, attach)[len(inputs) :] if inputs and hooks else []
            )
            hooked = replaced(outputs, is_float, self._attach(title, values, values + dummies, at_outputs))
            return getattr(result, "_make", tuple)(hooked) if isinstance(result, tuple) else hooked[0]

        return tuple(replaced(args, is_float, map(aten.alias, inputs))), finished
