import functools

import torch

import popxl
from popxl import ops
from popxl.errors import CoreError
from tests.ops.table import NO_GRADIENT, Case, Input, Reject, given

PAIR = [(5,), (5,)]


def graph(function, *tensors):
    return popxl.gcg().ir.create_graph(function, *tensors)


def product_and_sum(a, b):
    return a * b, a + b


def add_into_value(a, b):
    return ops.add_(a, b)


def add_into_reference(a: popxl.TensorByRef, b):
    ops.add_(a, b)


def calling(body):
    return lambda op, a, b: [*op(graph(body, a, b), a, b), a]


def marked_modified(op, a, b):
    op(graph(add_into_value, a, b), a, b).set_parent_input_modified(a)
    return a


def repeating(body, count):
    return lambda op, a, b: [*op(graph(body, a, b), count, a, b), a]


def while_small(op, n, a, b):
    def step(n, a, b):
        return n - 1, ops.sin(a) * b

    return op(graph(lambda n: ops.greater(n, popxl.constant(0)), n), graph(step, n, a, b), n, a, b)[1]


def each_replicas_trips(n, a, b):
    for trip in range(int(n.max())):
        a = torch.where((n > trip)[..., None], a.sin() * b, a)
    return a


def branching(op, cond, a, b):
    return op(cond, graph(lambda a, b: a * b, a, b), graph(lambda b: ops.sin(b), b), [a, b], [b])


def chosen(cond, a, b):
    return torch.where(cond[..., None], a * b, b.sin())


def unequal_branches(otherwise):
    return lambda op, cond, a, b: op(cond, graph(lambda a: a, a), graph(otherwise, a), [a], [a])


def outputs_of(op):
    return lambda *arguments: op(*arguments).outputs


loop = functools.partial(Case, ops.repeat, inputs=PAIR)

CASES = [
    Case(
        ops.call,
        lambda a, b: (a * b, a + b, a),
        PAIR,
        call=calling(product_and_sum),
        rejects=[
            Reject(ValueError, call=lambda op, a, b: op(graph(product_and_sum, a, b), a)),
            Reject(ValueError, call=lambda op, a, b: op(graph(product_and_sum, a, b), a, b, b)),
            Reject(TypeError, call=lambda op, a, b: op(graph(product_and_sum, a, b), a, None)),
            Reject(CoreError, call=lambda op, a, b: op(graph(product_and_sum, a, b), a, b[:1])),
        ],
    ),
    Case(
        ops.call,
        lambda a, b: (a + b, a),
        PAIR,
        call=calling(add_into_value),
        name="by_value",
        gradient=NO_GRADIENT,
    ),
    Case(
        ops.call, torch.add, PAIR, call=calling(add_into_reference), name="by_reference", gradient=NO_GRADIENT
    ),
    Case(ops.call_with_info, torch.add, PAIR, call=marked_modified, gradient=NO_GRADIENT),
    loop(
        lambda a, b: (a + 3 * b, a),
        call=repeating(lambda a, b: a + b, 3),
        name="implicit_input",
        tolerance=3,
        rejects=[
            Reject(ValueError, call=repeating(product_and_sum, -1)),
            Reject(ValueError, call=repeating(lambda a, b: (a, b, a), 2)),
            Reject(CoreError, call=repeating(lambda a, b: a[:1], 2)),
        ],
    ),
    loop(lambda a, b: (b, a, a), call=repeating(lambda a, b: (b, a), 3), name="swaps"),
    loop(lambda a, b: (a, b, a), call=repeating(product_and_sum, 0), name="no_iterations"),
    loop(
        lambda a, b: a + 3 * b,
        call=repeating(add_into_reference, 3),
        name="by_reference",
        tolerance=3,
        gradient=NO_GRADIENT,
    ),
    Case(
        ops.repeat_with_info,
        lambda a, b: a * b * b,
        PAIR,
        call=lambda op, a, b: op(graph(lambda a, b: a * b, a, b), 2, a, b).outputs,
    ),
    Case(
        ops.while_loop,
        each_replicas_trips,
        [Input((), lambda *_: [3, 0, 1], "int32", differentiable=False), *PAIR],
        call=while_small,
        replicas=3,
        tolerance=4,
    ),
    Case(
        ops.conditional,
        chosen,
        [given(True, "bool", differentiable=False), *PAIR],
        call=branching,
        name="then",
        rejects=[
            Reject(CoreError, [(), *PAIR]),
            Reject(CoreError, [Input((2,), dtype="bool"), *PAIR]),
            Reject(ValueError, call=unequal_branches(lambda a: (a, -a))),
            Reject(CoreError, call=unequal_branches(lambda a: a[:1])),
        ],
    ),
    Case(ops.conditional, chosen, [given(False, "bool"), *PAIR], call=branching, name="else"),
    Case(
        ops.conditional_with_info,
        chosen,
        [Input((), lambda *_: [True, False, True], "bool"), *PAIR],
        name="per_replica",
        call=lambda op, *tensors: branching(outputs_of(op), *tensors),
        replicas=3,
    ),
]
