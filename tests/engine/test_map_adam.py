"""A whole Adam update is one loop, which rounds as its steps would."""

import numpy as np
import pytest

from tests.engine.harness import dtype_name
from tests.engine.map_harness import assert_same, run_map

FACTORS = np.float32([0.9, 0.1, 0.999, 0.001, 1.7, 90.0, 1e-8, 0.01, -0.001])


def adam(apply, w, m, v, g, factors, corrects, decays):
    keep1, gain1, keep2, gain2, correction1, correction2, epsilon, decay, rate = factors
    m = apply("add", apply("mul", m, keep1), apply("mul", g, gain1))
    v = apply("add", apply("mul", v, keep2), apply("mul", apply("mul", g, gain2), g))
    top, bottom = (apply("mul", m, correction1), apply("mul", v, correction2)) if corrects else (m, v)
    direction = apply("div", top, apply("add", apply("sqrt", bottom), epsilon))
    if decays:
        direction = apply("add", direction, apply("mul", w, decay))
    return [apply("add", w, apply("mul", direction, rate)), m, v, direction]


def on_numpy(op, *args):
    return {"add": np.add, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt}[op](*args)


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize("decays", [False, True])
@pytest.mark.parametrize("results", [1, 3, 4], ids=["weight alone", "weight and moments", "direction too"])
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[:, :3], np.s_[::2, 1:38], np.s_[:, ::2]], ids=str)
def test_an_update_in_place_is_that_of_numpy_bit_for_bit(isa, corrects, decays, results, cut):
    w, m, v, g = (x[cut] for x in np.random.default_rng(0).normal(size=(4, 9, 701)).astype(np.float32))
    v[...] = v * v
    expected = adam(on_numpy, w, m, v, g, FACTORS, corrects, decays)
    inputs, steps = [w, m, v, g, *(np.broadcast_to(factor, w.shape) for factor in FACTORS)], []

    def record(op, *args):
        steps.append((op, dtype_name(w.dtype), list(args)))
        return len(inputs) + len(steps) - 1

    values = adam(record, *range(4), range(4, len(inputs)), corrects, decays)
    outputs = [w, m, v, np.empty_like(w)][:results]
    run_map(inputs, steps, values[:results], outputs)
    for actual, wanted in zip(outputs, expected, strict=False):
        assert_same(actual, wanted)
