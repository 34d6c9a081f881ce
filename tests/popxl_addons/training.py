"""One small network and its data, with a NumPy oracle, for the tests of the execution schemes."""

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops

WIDTH, ROWS = 6, 3
X = popxl.TensorSpec((ROWS, WIDTH), popxl.float32)
SEED = popxl.TensorSpec((2,), popxl.uint32)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(np.float32)


class Layer(addons.Module):
    """tanh(x @ w + b). Its variables start from the values that it is given, one set for each `init`."""

    def __init__(self, weights, dropout=0.0):
        super().__init__()
        self.weights, self.dropout = weights, dropout

    def build(self, x, seed=None):
        w = self.add_variable_input("w", [w for w, _ in self.weights])
        b = self.add_variable_input("b", [b for _, b in self.weights])
        y = ops.tanh(x @ w + b)
        return y if seed is None else ops.dropout(y, seed, self.dropout)


def first_weights(depth):
    return [(normal(2 * i, WIDTH, WIDTH), normal(2 * i + 1, WIDTH)) for i in range(depth)]


def mean_gradients(weights, xs, targets):
    """Of sum((y - target)^2) / 2, averaged over the micro-batches. Also the last layer's outputs."""
    values = [xs.astype(np.float64)]
    for w, b in weights:
        values.append(np.tanh(values[-1] @ w + b))
    gradient, found = values[-1] - targets, []
    for (w, _), x, y in reversed(list(zip(weights, values, values[1:], strict=False))):
        gradient = gradient * (1 - y * y)
        found.insert(0, (np.einsum("sri,sro->io", x, gradient) / len(xs), gradient.sum(1).mean(0)))
        gradient = gradient @ w.T
    return found, values[-1]


def trained(weights, xs, targets, updates, rate=0.1):
    for _ in range(updates):
        gradients, _ = mean_gradients(weights, xs, targets)
        weights = [
            (w - rate * dw, b - rate * db) for (w, b), (dw, db) in zip(weights, gradients, strict=True)
        ]
    return weights


def descend(variables, state, rate=0.1):
    for name, variable in variables.to_dict().items():
        ops.scaled_add_(variable, state.accum[name], b=-rate)
    ops.var_updates.accumulator_zero_(state.mean_accum_counter)


def run(feeds, layers, runs=1):
    """Run the current Ir. Returns each layer's (w, b), and the last outputs."""
    options = popxl.CompilationOptions(verify_passes=True)
    with popxl.Session(popxl.gir(), options=options) as session:
        for _ in range(runs):
            outputs = session.run(feeds)
    return [(session.get_tensor_data(v.w), session.get_tensor_data(v.b)) for v in layers], outputs


def assert_same_weights(found, expected):
    assert len(found) == len(expected)
    for pair, wanted in zip(found, expected, strict=True):
        for array, reference in zip(pair, wanted, strict=True):
            np.testing.assert_allclose(array, reference, atol=1e-5)
