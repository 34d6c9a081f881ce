"""Ops that put into a traced graph what `torch.export` would leave out. They never run on real tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _refuse_backward(*_: Any) -> None:
    raise NotImplementedError(
        "`forward` takes a gradient through a hook, an autograd.Function, a branch, a loop or a recurrent layer"
    )


def _marker(name: str, schema: str, examples: Callable[..., Any], *tags: Any) -> Any:
    def results(*arguments: Any) -> Any:
        example = examples(*arguments)
        return (
            [torch.empty_like(t) for t in example] if isinstance(example, list) else torch.empty_like(example)
        )

    op = torch.library.custom_op(f"popxl::{name}", results, mutates_args=(), schema=schema, tags=tags)
    op.register_fake(results)
    op.register_autograd(_refuse_backward)  # so that `requires_grad` reaches the results
    return getattr(torch.ops.popxl, name).default


# The value of the first operand, whose gradient goes to the second.
pass_gradient = _marker("pass_gradient", "(Tensor value, Tensor source) -> Tensor", lambda value, _: value)

# The values, whose gradients reach the sources through the backward code that has this key.
with_backward = _marker(
    "with_backward", "(Tensor[] values, Tensor[] sources, int key) -> Tensor[]", lambda values, *_: values
)

# Where backward code starts: the gradients of the results of its `with_backward`.
incoming_gradients = _marker(
    "incoming_gradients", "(Tensor[] results, int key) -> Tensor[]", lambda results, _: results
)

# A condition. The nodes of both branches follow it, and then the `cond` that chooses between their results.
branch_on = _marker("branch_on", "(Tensor condition) -> Tensor", lambda condition: condition)
cond = _marker(
    "cond", "(Tensor condition, Tensor[] then, Tensor[] otherwise) -> Tensor[]", lambda _, then, __: then
)

# A loop starts at a `branch_on`. Its body follows, and reads the value that each carry has in this iteration.
# `loop` takes their next values in the order of their numbers, and gives their last. With no count it goes on while
# the first is true, and `kept` stops the carries that its body does not read from being removed.
carry = _marker(
    "carry", "(Tensor start, Tensor initial, int number) -> Tensor", lambda _, initial, __: initial
)
loop = _marker(
    "loop",
    "(Tensor start, Tensor[] following, int? count, Tensor[] kept) -> Tensor[]",
    lambda _, following, *__: following,
)


def _recurrent_results(cell: str, t: Any, states: list[Any], *settings: Any) -> list[Any]:
    is_bidirectional = settings[-2]
    outputs = t.new_empty((*t.shape[:2], states[0].shape[-1] * (1 + is_bidirectional)))
    return [outputs, *(t.new_empty(state.shape) for state in states)]


# `torch.lstm` and the like. To learn the shapes of their results, PyTorch would trace every time step.
recurrent = _marker(
    "recurrent",
    "(str cell, Tensor input, Tensor[] states, Tensor[] weights, bool biased, int layers, float dropout, "
    "bool train, bool bidirectional, bool batch_first) -> Tensor[]",
    _recurrent_results,
    torch.Tag.nondeterministic_seeded,
)

# A function of popxl's tensors, whose results are like the examples. An op cannot hold it, so it has a key.
function_call = _marker(
    "function_call", "(Tensor[] operands, Tensor[] examples, int key) -> Tensor[]", lambda _, like, __: like
)
_FUNCTIONS: weakref.WeakKeyDictionary[Any, list[Callable[..., Any]]] = weakref.WeakKeyDictionary()  # by trace


def graph_function(
    function: Callable[..., Any], operands: Sequence[Any], examples: Sequence[Any]
) -> list[Any]:
    """Trace one node, which `function(*tensors)` converts. It returns a tensor, or a sequence like `examples`."""
    functions = _FUNCTIONS.setdefault(torch._guards.active_fake_mode(), [])
    if function not in functions:  # a second call of the model must trace the same key
        functions.append(function)
    return list(function_call(list(operands), list(examples), functions.index(function)))


def function_of(node: Any) -> Any:
    """The function of a `function_call` node."""
    return _FUNCTIONS[node.meta["val"][0].fake_mode][node.args[2]]
