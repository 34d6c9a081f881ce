"""What a module keeps from one call to the next: buffers, inputs that it writes, and Python state."""

import copy
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import popxl
from popxl import ops
from popxl.errors import CoreError
from tests.building import refused, store
from tests.from_torch.oracle import Net, run

XS = torch.tensor([[1.5, -2.0, 0.5], [1, 2, 3], [-4, 0, 2]])
CALLS = 0


def assert_calls_match(module):
    """Three calls give PyTorch's results and weights, and the import leaves the module as it was."""
    reference, before = copy.deepcopy(module), dict(vars(module))
    model = popxl.from_torch(module, XS[0])
    assert vars(module).keys() == before.keys() and all(vars(module)[k] is v for k, v in before.items())
    with model.ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream((3,), popxl.float32)
        sink = store(model(ops.host_load(source)))
    with popxl.Session(model.ir) as session:
        for x in XS:
            np.testing.assert_allclose(session.run({source: x})[sink], reference(x).detach(), 1e-5, 1e-6)
    model.copy_weights_to_module(session)
    for name, t in module.state_dict().items():
        np.testing.assert_allclose(t, reference.state_dict()[name], 1e-5, 1e-6, err_msg=name)
    return model


def average(m, x):
    m.a = 0.9 * m.a + 0.1 * x * m.v
    return m.a * m.w


def swap(m, x):
    old = m.a
    m.a, m.b = m.b + x, m.a
    return old


def written_and_assigned(m, x):
    m.a += x
    m.a = m.a * 2
    m.b.data = m.b + m.a
    m.w = nn.Parameter(m.w.detach() + 1)
    return m.b + m.w


def cached_table(m, x):
    if not hasattr(m, "table"):
        m.table = torch.arange(3).exp()
        m.register_buffer("mask", torch.ones(3), persistent=False)
    m.last, m.calls = x, m.calls + 1
    m.log.append(m.calls)
    return x * m.table * m.mask


@pytest.mark.parametrize(
    ("function", "updated"),
    [(average, {"a"}), (swap, {"a", "b"}), (written_and_assigned, {"a", "b", "w"}), (cached_table, set())],
)
def test_assignments_are_writes_and_caches_are_harmless(function, updated):
    module = Net(function, a=torch.zeros(3), b=torch.ones(3), calls=0, log=[])
    assert set(assert_calls_match(module).updated) == updated
    assert not module.log and "mask" not in module._buffers


def test_a_buffer_of_a_submodule_is_assigned():
    assert assert_calls_match(nn.Sequential(nn.ReLU(), Net(average, a=torch.zeros(3)))).updated == ("1.a",)


def counted(use):
    def function(m, x):
        m.calls += 1
        return use(m.calls, m.w * x)

    return function


def global_count(m, x):
    global CALLS
    CALLS += 1
    return x if CALLS < 500 else -x


def nested_count(m, x):
    m.schedule.steps["done"] += 1
    return x * m.schedule.steps["done"]


def recurrent(m, x):
    m.hidden = x if m.hidden is None else m.hidden + x
    return m.hidden


def delayed(m, x):
    m.queue.append(x)
    return m.queue[-4] if len(m.queue) > 3 else x


def growing(m, x):
    m.a = torch.cat([m.a, x])
    return m.a.sum()


def first_call(m, x):
    if not m.calls:
        m.calls = 1
        m.w.data.copy_(x)
    return m.w * x


def drawn_once(m, x):
    m.hidden = torch.randn(3) if m.hidden is None else m.hidden
    return x * m.hidden


def scheduled_reversal(m, x):
    m.calls += 1
    h = m.w * x
    h.register_hook(lambda g, factor=m.calls: -factor * g)
    return h


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (counted(lambda n, x: x * n), "self.calls"),
        (counted(lambda n, x: x * torch.tensor([n, 1, 1])), "self.calls"),
        (counted(lambda n, x: x if n < 1000 else x.relu()), "self.calls"),
        (counted(lambda n, x: x.relu() if n == 77 else x), "self.calls"),
        (counted(lambda n, x: x if n % 997 else x.detach()), "self.calls"),
        (counted(lambda n, x: x * 0.5 ** (n // 5000)), "self.calls"),
        (global_count, "CALLS"),
        (nested_count, r"self.schedule.steps\['done'\]"),
        (recurrent, "self.hidden"),
        (delayed, "self.queue"),
        (growing, "self.a"),
        (first_call, "self.calls"),
        (drawn_once, "self.hidden"),
        (scheduled_reversal, "self.calls"),
        (lambda m, x: x + torch.from_numpy(np.random.rand(3)), "np.random"),
        (lambda m, x: x if random.random() > 1e-9 else -x, "random"),
        (lambda m, x: x * m.generator.random(), "self.generator"),
        (lambda m, x, count=itertools.count(): x * next(count), "state outside the module"),  # noqa: B008
    ],
)
def test_python_state_that_reaches_the_result_is_refused(function, cause):
    module = Net(function, calls=0, hidden=None, queue=[], a=torch.zeros(0))
    module.schedule, module.generator = types.SimpleNamespace(steps={"done": 0}), np.random.default_rng(0)
    with refused(CoreError, f"depends on Python state that it changes: {cause}"):
        popxl.from_torch(module, XS[0])
    assert (module.calls, module.hidden, module.queue, module.schedule.steps) == (0, None, [], {"done": 0})
    assert CALLS == 0 and module.generator.random() == np.random.default_rng(0).random()


def test_numbers_that_pytorch_would_repeat_are_refused():
    def reseeded(m, x):
        torch.manual_seed(3)
        return x + torch.randn(3)

    with refused(CoreError, "seeds a generator to repeat random numbers"):
        popxl.from_torch(Net(reseeded), XS[0])


def test_imports_draw_different_numbers_and_manual_seed_repeats_them():
    def masks(*seeds):
        with popxl.Ir().main_graph:
            x, found = torch.ones(64), {}
            for index, seed in enumerate(seeds):
                if seed is not None:
                    torch.manual_seed(seed)
                found[index] = popxl.from_torch(nn.Dropout(), x)(x)
            return [mask.tobytes() for mask in run(found).values()]

    first = masks(1, 1, None)
    assert len({*first, *masks(None)}) == 4
    assert masks(1, 1, None) == first


def test_a_write_to_an_input_reaches_the_callers_tensor(ordered_ir):
    class Cache(nn.Module):
        def forward(self, cache, position, x):
            cache[position] = x
            position += 1
            return cache.sum()

    cache, position = popxl.variable(np.zeros(3, np.float32)), popxl.variable(np.int32([0]))
    model = popxl.from_torch(Cache(), (torch.zeros(3), torch.tensor([0]), torch.ones(())))
    totals = {f"after {x}": model(cache, position, np.float32(x)) for x in (2, 5)}
    found = run({**totals, "cache": cache, "position": position})
    assert model.updated_inputs == ("cache", "position")
    assert [t.tolist() for t in found.values()] == [2, 7, [2, 5, 0], [2]]
