"""Catches the calls of a model that `torch.export` would drop, refuse or trace with another meaning."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import aten, is_float
from popxl.importers.torch.tracing.custom_backward import CustomBackwards
from popxl.importers.torch.tracing.replacements import NO_GENERATOR, REPLACEMENTS
from popxl.importers.torch.tracing.trace_editor import TraceEditor

_Tensor = torch._C.TensorBase


def _refusing(reason: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(reason)

    return refuse


def _as_full_hook(hook: Any, module: Any, *gradients: Any) -> Any:
    """An old-style hook sees the operands of the module's last op. Only an activation has just one op."""
    changed = hook(module, *gradients)
    if changed is not None and (
        type(module).__module__ != "torch.nn.modules.activation" or module._parameters
    ):
        raise NotImplementedError("register_backward_hook is deprecated. Use register_full_backward_hook")
    return changed


def _dropout(t: Any, p: float, training: bool, inplace: bool) -> Any:
    """Switched off, it returns its operand, with which hooks and writes are then shared. Export would copy it."""
    is_off = p == 0 or (not training and 0 <= p <= 1)
    return t if is_off else torch.nn.functional.dropout(t, p, training, inplace)


def _recurrent(cell: str, *args: Any, **kwargs: Any) -> Any:
    """One node whose tracing costs the same for any length. Packed sequences and autocast are left to PyTorch."""
    if kwargs or not isinstance(args[3], bool) or torch.is_autocast_enabled("cpu"):
        return getattr(torch, cell)(*args, **kwargs)
    t, states, *settings = args
    return tuple(marker_ops.recurrent(cell, t, pytree.tree_leaves(states), *settings))


def _redirect_forward(function: Any, backwards: CustomBackwards) -> None:
    """Patch `forward` for the `apply` that is running. `apply` cannot be patched: a model may have bound it."""
    has_gradient = torch.is_grad_enabled()
    takes_context = function.setup_context is torch.autograd.Function.setup_context

    def forward(*args: Any, **kwargs: Any) -> Any:
        patch.stop()
        with torch.set_grad_enabled(has_gradient):
            returned = backwards.apply(function, *args[takes_context:], **kwargs)
            outputs = returned if isinstance(returned, tuple) else (returned,)
            if takes_context:  # `apply` would detach an argument that came back unmarked
                outputs = tuple(
                    aten.alias(t) if is_float(t) and any(t is a for a in args) else t for t in outputs
                )
            return outputs if isinstance(returned, tuple) else outputs[0]

    patch = mock.patch.object(function, "forward", staticmethod(forward))
    patch.start()


class _GradFn:
    """A tensor's `grad_fn`, which would otherwise take hooks and never call them."""

    def __init__(self, node: Any, register_hook: Callable[[Any], Any]) -> None:
        self._node = node
        refuse = _refusing("hooks of a grad_fn are not supported. Register it on the tensor")
        self.register_hook = self.register_prehook = lambda _: register_hook(refuse)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


class Interception(TorchFunctionMode):  # type: ignore[misc]
    """Intercepts the torch functions that one call of a model uses.

    Args:
        editor: The trace that it is part of.
        fake_weights: The fake tensor that export has put in the place of each weight.

    Attributes:
        custom_backwards: The Functions and hooks that the call used.
        reassigned: The tensors whose `data` it assigned.
    """

    def __init__(self, editor: TraceEditor, fake_weights: Mapping[Any, Any]) -> None:
        super().__init__()
        self._fake_weights = fake_weights
        self._editor, self.custom_backwards = editor, CustomBackwards(editor)
        self.reassigned: set[Any] = set()
        self._frozen: dict[Any, Any] = {}
        self._thread: int | None = threading.get_ident()  # None while PyTorch's own code runs
        self._handlers: dict[Any, Callable[..., Any]] = {
            **REPLACEMENTS,
            torch.Tensor.register_hook: self.custom_backwards.register_hook,
            torch.Tensor.register_post_accumulate_grad_hook: self._hook_after_accumulation,
            torch.Tensor.backward: _refusing("it calls backward()"),
            torch.autograd.backward: _refusing("it calls backward()"),
            torch.autograd.grad: self._grad,
            torch.nn.functional.dropout: _dropout,
            torch.ops.higher_order.cond: self._cond,
            torch.ops.higher_order.while_loop: self._while_loop,
            **{
                getattr(torch, cell): functools.partial(_recurrent, cell)
                for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
            },
            _Tensor.data.__get__: _Tensor.detach,
            _Tensor.data.__set__: self._set_data,
            _Tensor.grad_fn.__get__: self._grad_fn,
            _Tensor.requires_grad.__set__: self._set_requires_grad,
            _Tensor.requires_grad_: self._set_requires_grad,
        }

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = self._with_fake_weights(args)
        kwargs = {name: self._with_fake_weights(value) for name, value in (kwargs or {}).items()}
        if function in self._handlers:
            return self._handlers[function](*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise NotImplementedError(NO_GENERATOR)
        is_mapped = getattr(function, "__name__", "") == "custom_function_call"
        if is_mapped and torch.is_grad_enabled() and any(is_float(t) and t.requires_grad for t in args):
            raise NotImplementedError(
                f"{args[0].__name__} is an autograd.Function inside a torch.func transform"
            )
        start, thread, self._thread = self._editor.last(), self._thread, None
        try:
            result = function(*args, **kwargs)
        finally:
            self._thread = thread
        if is_float(result) and args and result is args[0] and self._editor.last() is start.next:
            self._editor.bypass_no_op(result)
        return result

    def _with_fake_weights(self, value: Any) -> Any:
        """Export treats a weight as a constant if the model reaches it through a list, a closure or a view."""
        if type(value) in (tuple, list):
            return type(value)(map(self._with_fake_weights, value))
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return value
        if value._base in self._fake_weights and value not in self._fake_weights:
            return value._view_func_unsafe(self._fake_weights[value._base])
        return self._fake_weights.get(value, value)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enter the mode, and replace for this thread the calls that no mode sees."""
        original_hooks, get_hooks = modules.BackwardHook, modules.Module._get_backward_hooks
        backwards = self.custom_backwards

        def in_model() -> bool:
            return self._thread == threading.get_ident()

        def on_new_context(ctx: Any) -> None:
            # PyTorch's own Functions implement its library ops, which the trace keeps whole.
            if in_model() and not ctx._forward_cls.__module__.startswith("torch._"):
                _redirect_forward(ctx._forward_cls, backwards)

        def full_hooks(module: Any) -> Any:
            full, old = get_hooks(module)
            if in_model():
                return full + [functools.partial(_as_full_hook, hook) for hook in old], []
            return full, old

        class Hooks:
            def __init__(self, module: Any, hooks: list[Any], pre_hooks: list[Any]) -> None:
                self._hook = functools.partial(backwards.hook_module, module, hooks, pre_hooks)

            def setup_input_hook(self, args: Any) -> Any:
                self.setup_output_hook: Callable[[Any], Any] = lambda result: result
                if torch.is_grad_enabled():
                    args, self.setup_output_hook = self._hook(args)
                return args

        with (
            mock.patch.object(BackwardCFunction, "__init__", on_new_context),
            mock.patch.object(
                modules, "BackwardHook", lambda *a: (Hooks if in_model() else original_hooks)(*a)
            ),
            mock.patch.object(modules.Module, "_get_backward_hooks", full_hooks),
            torch.compiler.set_stance("force_eager"),  # torch.cond would compile its branches
            self,
        ):
            yield

    def _hook_after_accumulation(self, t: Any, _: Any) -> Any:
        reason = "register_post_accumulate_grad_hook is not supported. Use register_hook"
        return self.custom_backwards.register_hook(t, _refusing(reason))

    def _grad_fn(self, t: Any) -> Any:
        return t.grad_fn and _GradFn(t.grad_fn, functools.partial(self.custom_backwards.register_hook, t))

    def _grad(self, *args: Any, **kwargs: Any) -> Any:
        with self._editor.finding_saved_results():
            gradients = torch.autograd.grad(*args, **kwargs)
        if kwargs.get("create_graph"):
            return gradients
        return pytree.tree_map_only(_Tensor, _Tensor.detach, gradients)

    def _set_data(self, t: Any, value: Any) -> None:
        if (t.shape, t.dtype) != (value.shape, value.dtype):
            raise NotImplementedError("it assigns `data` of another shape or dtype")
        self._editor.rebind(t, marker_ops.pass_gradient(value, t) if is_float(t) else value.clone())
        with disable_proxy_modes_tracing():  # for the fingerprints
            t.detach().copy_(value)
        self.reassigned.add(t)

    def _set_requires_grad(self, t: Any, requires_grad: bool = True) -> Any:
        if t.requires_grad and t.is_leaf and not requires_grad:
            with torch.enable_grad():
                self._frozen[t] = aten.alias(t)
            self._editor.rebind(t, t.detach())
        elif requires_grad and t in self._frozen:
            self._editor.rebind(t, self._frozen.pop(t))
        return t.requires_grad_(requires_grad)

    def _while_loop(self, condition: Any, body: Any, initial: Any, others: Any = ()) -> Any:
        """A loop with no count, whose first carry is the condition."""

        def goes_on(values: Any) -> Any:
            return torch.as_tensor(condition(*values, *others)).reshape(())

        initial = [t if torch.is_tensor(t) else torch.scalar_tensor(t, dtype=torch.int64) for t in initial]
        with self:
            first = goes_on(initial)
        start = marker_ops.branch_on(first)
        carried = [marker_ops.carry(start, t, number) for number, t in enumerate([first, *initial])]
        with self, self._editor.without_side_effects():
            new = list(body(*carried[1:], *others))
            following = [goes_on(new), *new]
        types = [[(tuple(t.shape), t.dtype) for t in state] for state in (initial, new)]
        if types[0] != types[1]:
            raise TypeError(f"the body of torch.while_loop takes {types[0]}, but returns {types[1]}")
        return tuple(marker_ops.loop(start, following, None, carried)[1:])

    def _cond(self, condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
        """Both branches are traced in line, where they can use all that the rest of the model can."""
        if not isinstance(condition, torch.Tensor):
            condition = torch.scalar_tensor(condition, dtype=torch.bool)
        start = marker_ops.branch_on(condition)
        with self, self._editor.without_side_effects():
            (first, nesting), (second, other) = (pytree.tree_flatten(f(*operands)) for f in (then, otherwise))
        types = [[(tuple(t.shape), t.dtype) for t in results] for results in (first, second)]
        if nesting != other or types[0] != types[1]:
            raise TypeError(f"the branches of torch.cond return {types[0]} and {types[1]}")
        return pytree.tree_unflatten(marker_ops.cond(start, first, second), nesting)
