"""The gradient of `repeat`, against PyTorch's of the same loop in Python."""

import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import TensorByRef, ops
from popxl.backends import CpuBackend
from popxl.compiler import compile
from popxl.compiler.program import functions_under
from popxl.errors import GradientError
from popxl.transforms import ExpectedConnection, GradGraphInfo, autodiff
from tests.building import floats, refused, spec, values
from tests.ops.programs import build, evaluate, gradients_of

STEPS, WIDTH = 5, 3


def loop(body, count, *arguments):
    return ops.repeat(popxl.gir().create_graph(body, *arguments), count, *arguments)


def call(function, *arguments):
    return ops.call(popxl.gir().create_graph(function, *arguments), *arguments)


def start():
    return popxl.constant(0, popxl.int32)


def data(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def check(function, oracle, *shapes):
    """Compare the gradients of one result, and the gradients of those."""
    arrays = data(*shapes)
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    result, every = oracle(*leaves), range(len(arrays))
    seed, *again = data(result.shape, *shapes, seed=1)
    first = torch.autograd.grad(result, leaves, torch.tensor(seed).double(), create_graph=True)
    total = sum(((g + t) * torch.tensor(s)).sum() for g, t, s in zip(first, leaves, again, strict=True))
    once = gradients_of(function, len(arrays), every)
    twice = gradients_of(
        lambda *ts: [g + t for g, t in zip(once(*ts), ts, strict=False)], len(arrays) + 1, every
    )
    for gradients, seeds, expected in [(once, [], first), (twice, again, torch.autograd.grad(total, leaves))]:
        for found in evaluate(gradients, *arrays, seed, *seeds).values():
            for gradient, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(gradient, wanted.detach(), rtol=2e-4, atol=2e-5)


def iterated(body, count, *state):
    for _ in range(count):
        new = body(*state)
        state = (*new, *state[len(new) :])
    return state


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_carried_and_invariant_inputs_beside_another_path(count):
    check(
        lambda x, w: loop(lambda h, w: ops.tanh(h @ w), count, x, w)[0] + x @ w,
        lambda x, w: iterated(lambda h, w: [(h @ w).tanh()], count, x, w)[0] + x @ w,
        (2, WIDTH),
        (WIDTH, WIDTH),
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b, c, w: (b, c, a * w),
        lambda a, b, c, w: (b * b, c * w, w),
        lambda a, b, c, w: (a + b * c, a * 0.5, a * 0.5),
        lambda a, b, c, w: (a * b + c * w, b.detach() * 0.5, c),
    ],
    ids=["rotation", "delay", "fan_out", "detached"],
)
@pytest.mark.parametrize("count", [3, 4])
def test_a_gradient_moves_between_carries(body, count):
    check(
        lambda *ts: loop(body, count, *ts)[0] + ts[0] * ts[1] * ts[2] * ts[3],
        lambda *ts: iterated(body, count, *ts)[0] + ts[0] * ts[1] * ts[2] * ts[3],
        *[(2,)] * 4,
    )


def test_a_carry_that_starts_constant_or_ends_constant_and_one_tensor_twice():
    def body(total, first, x):
        return total * x + first * first, popxl.constant([2.0, 3.0])

    check(
        lambda x: loop(body, 3, popxl.constant([1.0, 1.0]), x, x)[0],
        lambda x: iterated(lambda t, f, x: (t * x + f * f, torch.tensor([2.0, 3.0])), 3, 1, x, x)[0],
        (2,),
    )


def recurrent(read, write):
    def function(xs, w):
        def body(i, h, ys, xs, w):
            h = ops.tanh(read(xs, i).reshape(h.shape) + h @ w)
            ys = write(ys, i, h, [0], [1], True)
            i += 1
            return i, h, ys

        with popxl.in_sequence():
            return loop(body, len(xs), start(), ops.init(xs.shape[1:], xs.dtype), ops.init(**xs.spec), xs, w)[
                2
            ]

    return function


def recurrent_oracle(xs, w):
    states = [torch.zeros_like(xs[0])]
    for x in xs:
        states.append((x + states[-1] @ w).tanh())
    return torch.stack(states[1:])


READS = {
    "slice": lambda xs, i: ops.dynamic_slice(xs, i, [0], [1], True),
    "gather": ops.gather,
    "both": lambda xs, i: (xs[i] + ops.dynamic_slice(xs, i, [0], [1], True)) / 2,
}


@pytest.mark.parametrize("write", [ops.dynamic_update, ops.dynamic_update_])
@pytest.mark.parametrize("read", READS)
def test_a_recurrent_network(read, write):
    check(recurrent(READS[read], write), recurrent_oracle, (STEPS, WIDTH), (WIDTH, WIDTH))


@pytest.mark.parametrize("read", READS)
def test_no_iteration_passes_over_a_whole_sequence(read):
    steps = 1000
    arrays = data((steps, WIDTH), (WIDTH, WIDTH), (steps, WIDTH))
    ir, *_ = build(gradients_of(recurrent(READS[read], ops.dynamic_update_), 2, [0, 1]), arrays)
    options = popxl.CompilationOptions(backend=CpuBackend())
    main = options.backend.optimise(compile(ir, options), options)
    bodies = [function.body for function in functions_under(main) if function is not main]
    whole = {i.kind.name for body in bodies for i in body if any(steps in view.shape for view in i.operands)}
    assert whole == {"take_along_axis", "put_along_axis_"} and sum(map(len, bodies)) < 100


def test_loops_calls_and_conditionals_inside():
    def body(i, h, w):
        (inner,) = loop(lambda h, w: call(lambda t: ops.sin(t) * t, h * w)[0], 2, h, w)
        branches = [
            popxl.gir().create_graph(f, h, w) for f in (lambda a, w: a * a + w, lambda a, w: a - w * w)
        ]
        return i + 1, *ops.conditional(ops.cast(i % 2, popxl.bool), *branches, [inner, w], [inner, w])

    def oracle(h, w):
        for i in range(3):
            for _ in range(2):
                h = (h * w).sin() * h * w
            h = h * h + w if i % 2 else h - w * w
        return h

    check(lambda x, w: call(lambda x, w: loop(body, 3, start(), x, w)[1], x, w)[0], oracle, (4,), (4,))


def test_dropout_draws_the_same_masks_backwards():
    def function(x):
        def body(seed, h):
            seed, own = ops.split_random_seed(seed)
            return seed, ops.dropout(h, own, 0.25)

        return loop(body, 3, popxl.constant([1, 2], popxl.uint32), x)[1]

    ones = np.ones(64, np.float32)
    (kept,), (gradient,) = (
        evaluate(f, *[ones] * n)["engine"] for n, f in [(1, function), (2, gradients_of(function, 1, [0]))]
    )
    assert 0 < np.count_nonzero(kept) < 64
    np.testing.assert_allclose(gradient, kept, rtol=1e-6)


def test_float16_gradients_add_up_in_float32():
    function = gradients_of(lambda x, w: loop(ops.add, 5000, x, w), 2, [1])
    assert evaluate(function, *np.ones(3, np.float16))["engine"] == [5000]


def test_a_linear_loop_of_any_length_keeps_nothing(ir):
    info = autodiff(ir.create_graph(lambda x: loop(ops.negate, 2**62, x), spec()))
    assert [op.kind for op in info.graph.ops] == ["repeat"] and len(info.graph.inputs) == 1


def test_each_part_stays_on_its_ipu():
    def body(a, b, w):
        with popxl.ipu(1):
            b = b * ops.sin(a.copy_to_ipu(1, 0)) * w
        return a * b.copy_to_ipu(0), b

    def function(a, b):
        with popxl.ipu(1):
            moved = b.copy_to_ipu(1, 0)
            w = moved + 1
        return loop(body, 3, a, moved, w)[0]

    def oracle(a, b):
        return iterated(lambda a, b, w: (a * b * a.sin() * w, b * a.sin() * w), 3, a, b, b + 1)[0]

    check(function, oracle, (2,), (2,))
    ir, *_ = build(gradients_of(function, 2, [0, 1]), data(2, 2, 2))
    assert [f for f in popxl.lint(ir) if f.check != "extension"] == []


def test_the_addons_backward_and_bookkeeping_that_happens_once(ordered_ir, capfd):
    def body(h, w, count: TensorByRef):
        with popxl.transforms.bookkeeping():
            count += 1
        return ops.print_tensor(h, "state", print_gradient=False) * h * w

    x, w, count = floats(2, 3, 0)
    dx, dw = addons.backward(loop(body, 2, x, w, count)[0] + x, [x, w])
    assert values(dx, dw, count) == [4 * 8 * 27 + 1, 16 * 27, 2]
    assert capfd.readouterr().err.count("state") == 4  # twice on each back end


def test_a_gradient_graph_that_is_given_for_the_body_is_used(ordered_ir):
    body = ordered_ir.create_graph(ops.floor, spec())
    body.differentiable = False
    graph = ordered_ir.create_graph(lambda x: ops.repeat(body, 3, x), spec())
    with refused(GradientError, "marked as not differentiable"):
        autodiff(graph)
    seed, result = (ExpectedConnection.gradient_of(t) for t in (*body.outputs, *body.inputs))
    by_hand = GradGraphInfo.create(ordered_ir.create_graph(lambda g: g * 5, spec()), body, [seed], [result])
    assert values(*ops.call(autodiff(graph, called_graphs_grad_info={body: by_hand}).graph, 1)) == [125]


def writes_a_view(h):
    ops.relu_(ops.slice_(h, 0, 1))
    return h


def reads_an_earlier_view(h):
    view = h.reshape_((2,))
    h += 1
    return view * view


def loads(h):
    return h * ops.host_load(popxl.h2d_stream((2,), popxl.float32))


@pytest.mark.parametrize(
    ("body", "message"), [(writes_a_view, "relu_"), (reads_an_earlier_view, "add_"), (loads, "host_load")]
)
def test_a_body_that_cannot_be_differentiated_matters_only_to_a_required_gradient(ordered_ir, body, message):
    inner = ordered_ir.create_graph(lambda x, w: loop(body, 2, x)[0] + x + w, spec(2), spec(2))
    graph = ordered_ir.create_graph(lambda x, w: ops.call(inner, x, w), spec(2), spec(2))
    with refused(GradientError, message):
        autodiff(graph)
    info = autodiff(graph, grads_required=graph.inputs[1:])
    assert values(*ops.call(info.graph, np.float32([3, 4]))) == [[3, 4]]
