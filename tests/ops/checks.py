"""What a row of the table buys. Each check runs on the engine and on the reference back end."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.errors import GradientError
from tests.ops.programs import build, evaluate, gradients_of, numpy_dtype
from tests.ops.table import FROM_ORACLE, NO_GRADIENT, UNCHECKED, as_list, normal

# The error allowed, relative to 1 + |expected|. For the 16-bit floats it is one unit in the last place.
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 3e-6, "float64": 1e-12}
TOLERANCES |= {"complex64": 1e-5, "complex128": 1e-12}
GRADIENT_SLACK = 4


def is_float(array):
    return array.dtype.kind not in "biuc"


def rounded(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype, order="C")


def make_inputs(case, dtype):
    rng, replicas = np.random.default_rng(0), (case.replicas,) * (case.replicas > 1)
    arrays = []
    for entry in case.inputs:
        own = numpy_dtype(entry.dtype or dtype)
        arrays.append(rounded((entry.data or case.data)(rng, replicas + entry.shape, own), own))
    return arrays


def in_64_bits(array):
    return rounded(
        array, np.float64 if is_float(array) else complex if array.dtype.kind == "c" else array.dtype
    )


def to_torch(array):
    return torch.from_numpy(rounded(array, np.int64) if array.dtype.kind in "iu" else in_64_bits(array))


def to_array(value):
    return value.detach().resolve_conj().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def ask_oracle(case, arrays):
    with np.errstate(all="ignore"):
        results = case.oracle(*map(in_64_bits if case.takes_arrays else to_torch, arrays))
    return [to_array(result) for result in as_list(results)]


def expected_results(case, arrays, dtype):
    results = ask_oracle(case, arrays)
    names = case.results or [None] * len(results)
    return [
        rounded(result, numpy_dtype(name or ("bool" if result.dtype == bool else dtype)))
        for result, name in zip(results, names, strict=True)
    ]


def assert_results(found, expected, tolerance, note=""):
    """Compare what `evaluate` returned with a list of arrays. A tolerance of 0 asks for equality."""
    for backend, results in found.items():
        for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            where = f"result {index} on the {backend} back end, {note}"
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), where
            allowed = tolerance * TOLERANCES.get(wanted.dtype.name, 0)
            if result.tobytes() == wanted.tobytes():
                continue
            if allowed:
                np.testing.assert_allclose(
                    in_64_bits(result), in_64_bits(wanted), allowed, allowed, err_msg=where
                )
            else:
                np.testing.assert_array_equal(in_64_bits(result), in_64_bits(wanted), err_msg=where)


def assert_values(case, function, arrays, expected, dtype):
    found = evaluate(function, *arrays, replicas=case.replicas)
    assert_results(found, expected, 0 if case.exact else case.tolerance, f"in {dtype}")


def form(case, op):
    return lambda *tensors: case.apply(op, tensors)


def scattered(case, array):
    """A larger array that holds this one transposed, reversed and with gaps. `gathered` undoes it."""
    lead = int(case.replicas > 1)
    flipped = array.transpose((*range(lead), *reversed(range(lead, array.ndim))))
    shape = flipped.shape[lead:]
    storage = np.ones(flipped.shape[:lead] + tuple(2 * size + 1 for size in shape), array.dtype)
    storage[(..., *[slice(-2, None, -2)] * len(shape))] = flipped
    return storage


def gathered(t):
    return ops.slice_(t, start=[-2] * t.rank, step=[-2] * t.rank).transpose_() if t.rank else t


def values(case):
    for dtype in (*case.dtypes, *case.also):
        arrays = make_inputs(case, dtype)
        assert_values(case, form(case, case.op), arrays, expected_results(case, arrays, dtype), dtype)


def strided(case):
    def through_views(*tensors):
        return case.apply(case.op, [gathered(t) for t in tensors])

    for dtype in case.dtypes:
        arrays = make_inputs(case, dtype)
        storage = [scattered(case, array) for array in arrays]
        assert_values(case, through_views, storage, expected_results(case, arrays, dtype), dtype)


def in_place(case):
    """The result and the target both hold the new value, and a view's gaps and the other inputs are spared."""

    def directly(*tensors):
        return [case.apply(case.in_place, tensors)[0], *tensors]

    def through_a_view(storage, *others):
        return [case.apply(case.in_place, [gathered(storage), *others])[0], storage]

    for dtype in case.dtypes:
        target, *others = arrays = make_inputs(case, dtype)
        new = expected_results(case, arrays, dtype)[0]
        assert_values(case, directly, arrays, [new, new, *others], dtype)
        assert_values(
            case, through_a_view, [scattered(case, target), *others], [new, scattered(case, new)], dtype
        )
    with pytest.raises(GradientError, match="overwrites"):
        build(gradients_of(form(case, case.in_place), len(arrays), [0]), arrays, case.replicas)


def view(case):
    """A write to the view reaches just the elements that it shows, and a write to the copy reaches none."""

    def overwrite(op, *tensors):
        (result,) = case.apply(op, tensors)
        before = ops.identity(result)
        ops.var_updates.accumulator_zero_(result)
        return [before, *tensors]

    for dtype in case.dtypes:
        arrays = make_inputs(case, dtype)
        expected = expected_results(case, arrays, dtype)
        starts = np.cumsum([0, *[array.size for array in arrays]])
        numbers = [
            start + np.arange(a.size).reshape(a.shape) for start, a in zip(starts, arrays, strict=False)
        ]
        (shown,) = ask_oracle(case, numbers)
        cleared = [
            np.where(np.isin(n, shown), np.zeros_like(a), a) for n, a in zip(numbers, arrays, strict=True)
        ]
        assert_values(case, functools.partial(overwrite, case.view), arrays, expected + cleared, dtype)
        assert_values(case, functools.partial(overwrite, case.op), arrays, expected + arrays, dtype)


def differentiable_inputs(case, arrays):
    if case.gradient is NO_GRADIENT:
        return []
    return [i for i, array in enumerate(arrays) if is_float(array) and case.inputs[i].differentiable]


def seeds_for(results, seed):
    rng = np.random.default_rng(seed)
    return [rounded(normal(rng, a.shape, a.dtype), a.dtype) for a in results if is_float(a)]


def leaves(arrays):
    return [to_torch(array).requires_grad_(is_float(array)) for array in arrays]


def pull_back(results, seeds, inputs):
    """PyTorch's gradients, with zeros where none arrives."""
    total = sum((result * seed).sum() for result, seed in zip(results, seeds, strict=True))
    if not total.requires_grad:
        return [torch.zeros_like(t) for t in inputs]
    return torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)


def oracle_gradients(case, inputs, seeds, wanted):
    if case.gradient is not FROM_ORACLE:
        return as_list(case.gradient(*seeds, *inputs))
    results = [result for result in as_list(case.oracle(*inputs)) if result.is_floating_point()]
    return pull_back(results, seeds, [inputs[i] for i in wanted])


def assert_gradients(case, function, arrays, expected, like, dtype, slack):
    expected = [rounded(to_array(gradient), a.dtype) for gradient, a in zip(expected, like, strict=True)]
    found = evaluate(function, *arrays, replicas=case.replicas)
    for i, gradient in enumerate(expected):
        # A float32 input's gradient may have passed through the 16-bit float under test.
        ratio = max(1, TOLERANCES.get(dtype, 0) / TOLERANCES[gradient.dtype.name])
        one = {backend: [results[i]] for backend, results in found.items()}
        assert_results(one, [gradient], slack * ratio * case.tolerance, f"gradient {i} in {dtype}")


def gradients(case):
    def check_saved(info):
        kinds = [connection.connection_type.name for connection in info.expected_inputs]
        assert case.saves in (None, kinds.count("Fwd")), f"the gradient graph takes {info.inputs}"

    for dtype in case.dtypes:
        arrays = make_inputs(case, dtype)
        wanted = differentiable_inputs(case, arrays)
        seeds = seeds_for(expected_results(case, arrays, dtype), 1)
        if not wanted:
            continue
        expected = oracle_gradients(case, leaves(arrays), leaves(seeds), wanted)
        for op in filter(None, (case.op, case.view)):
            function = gradients_of(form(case, op), len(arrays), wanted, check_saved)
            like = [arrays[i] for i in wanted]
            assert_gradients(case, function, arrays + seeds, expected, like, dtype, GRADIENT_SLACK)


def bfloat16(case):
    """Values and gradients only: the other checks see nothing of a dtype but its size, which float16 shares."""
    case = dataclasses.replace(case, dtypes=["bfloat16"], also=(), view=None)
    values(case)
    if gradients in checks_for(case):
        gradients(case)


def refused_gradients(case):
    """Autodiff raises for each input that gets no gradient, and never makes up zeros."""

    def differentiate(index, *tensors):
        graph = popxl.gcg().ir.create_graph(form(case, case.op), *tensors)
        with pytest.raises(GradientError):
            popxl.transforms.autodiff(graph, grads_required=[graph.inputs[index]])
        return []

    for index in refused_inputs(case):
        build(functools.partial(differentiate, index), make_inputs(case, case.dtypes[0]), case.replicas)


def refused_inputs(case):
    return [
        i for i, entry in enumerate(case.inputs) if case.gradient is NO_GRADIENT or not entry.differentiable
    ]


def lost_gradients(case):
    """Where no oracle checks a float input's gradient, autodiff may leave it out only if the results are flat."""
    arrays = make_inputs(case, case.dtypes[0])

    def is_left_out(index):
        def differentiate(*tensors):
            graph = popxl.gcg().ir.create_graph(form(case, case.op), *tensors)
            provided = [t for t in graph.outputs if t.dtype.is_floating_point]
            infos.append(popxl.transforms.autodiff(graph, provided, graph.inputs[index], allow_unused=True))
            return []

        infos = []
        try:
            build(differentiate, arrays, case.replicas)
        except GradientError:
            return False
        except ValueError as error:
            assert "variables belong in the main graph" in str(error)
            return False
        return infos[0].inputs and not infos[0].outputs

    for index in filter(is_left_out, unchecked_inputs(case, arrays)):
        nudged = [a * a.dtype.type(1 + 2**-9) if i == index else a for i, a in enumerate(arrays)]
        before, after = (
            evaluate(form(case, case.op), *xs, replicas=case.replicas) for xs in (arrays, nudged)
        )
        for old, new in zip(before["engine"], after["engine"], strict=True):
            if is_float(old):
                np.testing.assert_array_equal(new, old, f"input {index} matters, but gets no gradient")


def unchecked_inputs(case, arrays):
    checked = [] if case.gradient is UNCHECKED else differentiable_inputs(case, arrays)
    is_meant = case.op in (ops.detach, ops.detach_)
    return [i for i, array in enumerate(arrays) if is_float(array) and i not in checked and not is_meant]


def second_gradients(case):
    """Differentiate the gradient graph in the inputs and the seeds."""
    arrays = make_inputs(case, "float32")
    wanted = differentiable_inputs(case, arrays)
    operands = arrays + seeds_for(expected_results(case, arrays, "float32"), 1)
    varied = [*wanted, *range(len(arrays), len(operands))]
    first = gradients_of(form(case, case.op), len(arrays), wanted)

    def first_and_operands(*tensors):  # returning an operand gives it a gradient, even where the op is linear
        return [*first(*tensors), *[tensors[i] for i in varied]]

    inputs = leaves(operands)
    results = [*oracle_gradients(case, inputs[: len(arrays)], inputs[len(arrays) :], wanted)]
    results += [inputs[i] for i in varied]
    seeds = seeds_for([operands[i] for i in wanted + varied], 2)
    expected = pull_back(results, leaves(seeds), [inputs[i] for i in varied])
    function, like = gradients_of(first_and_operands, len(operands), varied), [operands[i] for i in varied]
    assert_gradients(case, function, operands + seeds, expected, like, "float32", GRADIENT_SLACK**2)


def rejections(case):
    for index, reject in enumerate(case.rejects):
        bad = dataclasses.replace(
            case,
            inputs=case.inputs if reject.inputs is None else reject.inputs,
            kwargs={**case.kwargs, **reject.kwargs},
            call=reject.call or case.call,
        )
        arrays = make_inputs(bad, reject.dtype or case.dtypes[0])
        for op in filter(None, (case.op, case.in_place, case.view)):
            with pytest.raises(reject.error, match=reject.match) as raised:
                evaluate(form(bad, op), *arrays, replicas=case.replicas)
                pytest.fail(f"{op.__name__} accepted rejection {index}")
            named = re.search(r"at \S*tests.ops.\S*\.py:\d+", str(raised.value.args[0]))
            assert named, f"rejection {index} does not name the user's line: {raised.value}"


def checks_for(case):
    """The checks that apply to a row."""
    arrays = [np.zeros((), numpy_dtype(entry.dtype or case.dtypes[0])) for entry in case.inputs]
    differentiable = case.gradient is not UNCHECKED and differentiable_inputs(case, arrays)
    applies = {
        values: True,
        strided: any(entry.shape for entry in case.inputs),
        in_place: case.in_place,
        view: case.view,
        gradients: differentiable,
        second_gradients: differentiable and case.twice and "float32" in case.dtypes,
        bfloat16: {"float32", "float16"} <= set(case.dtypes),
        refused_gradients: refused_inputs(case),
        lost_gradients: unchecked_inputs(case, arrays),
        rejections: case.rejects,
    }
    return [check for check, applied in applies.items() if applied]
