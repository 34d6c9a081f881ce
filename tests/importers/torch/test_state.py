"""What a module keeps from one call to the next: buffers, inputs that it writes, and Python state."""

import copy
import functools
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
from tests.importers.torch.oracle import Net, check, run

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


def filled_once(m, x):
    if not m.calls:
        m.calls = 1
        m.a.copy_(torch.arange(3))
        m.b = torch.arange(3).exp()
    return x * m.a + m.b


def reset_each_time(m, x):
    y = x + m.b
    m.b.zero_()
    m.a.fill_(2)
    m.a[0] = 1
    return y * m.a


def assigned_view(m, x):
    y = m.a * m.w
    m.a = torch.stack([x, y], 1)[:, 1].detach()
    return y


def logged_now_and_then(m, x):
    m.calls += 1
    if m.calls % 100 == 0:
        m.log.append(x.mean().item())
    return x * x.sum().item()


def layer_drop_switched_off(m, x):
    random.random()
    return x if np.random.uniform(0, 1) < 0.0 else m.w * x


@pytest.mark.parametrize(
    ("function", "updated"),
    [
        (average, {"a"}),
        (swap, {"a", "b"}),
        (written_and_assigned, {"a", "b", "w"}),
        (assigned_view, {"a"}),
        (filled_once, {"a", "b"}),
        (reset_each_time, {"a", "b"}),
        (cached_table, set()),
        (logged_now_and_then, set()),
        (layer_drop_switched_off, set()),
    ],
)
def test_assignments_are_writes_and_caches_are_harmless(function, updated):
    module = Net(function, a=torch.zeros(3), b=torch.ones(3), calls=0, log=[])
    assert set(assert_calls_match(module).updated) == updated
    assert not module.log and "mask" not in module._buffers


def test_a_buffer_of_a_submodule_is_assigned():
    assert assert_calls_match(nn.Sequential(nn.ReLU(), Net(average, a=torch.zeros(3)))).updated == ("1.a",)


def test_a_shared_submodule_writes_its_buffers_each_time():
    norm = nn.BatchNorm1d(3)
    check(nn.Sequential(norm, nn.Tanh(), norm), XS)


def test_tables_are_cached_anywhere_and_leave_nothing_behind():
    @functools.cache
    def squares(size):
        return torch.arange(size) ** 2

    class Tables(nn.Module):
        ramp = None

        def __init__(self):
            super().__init__()
            self.grown = nn.Buffer(torch.zeros(1), persistent=False)

        def table(self, size):
            if Tables.ramp is None:
                Tables.ramp = torch.arange(size) + 1
            if len(self.grown) < size:
                self.grown = torch.arange(size).exp()
            return Tables.ramp * self.grown + squares(size)

        def forward(self, x):
            return x * self.table(len(x))

    module = Tables()
    model = popxl.from_torch(module, XS[0])
    with model.ir.main_graph:
        np.testing.assert_allclose(run({"y": model(XS[0])})["y"], module(XS[0]), 1e-6)


def test_a_refused_write_to_a_plain_tensor_is_undone():
    module = Net(lambda m, x: x * m.step.add_(1))
    module.step = torch.zeros(())
    with refused(CoreError, "step"):
        popxl.from_torch(module, XS[0])
    assert module.step == 0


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


class Steps:
    __slots__ = ("own",)
    shared = 0


def class_count(m, x):
    Steps.shared += 1
    return x if Steps.shared < 500 else -x


def slot_count(m, x):
    m.steps.own += 1
    return x if m.steps.own < 500 else -x


def length_count(m, x):
    m.queue.append(1)
    return x if len(m.queue) < 500 else -x


def earlier_item(m, x):
    earlier, m.hidden = m.hidden, x.sum().item()
    return x * (m.hidden if earlier is None else earlier)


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
        (class_count, "Steps.shared"),
        (slot_count, "self.steps.own"),
        (length_count, "self.queue"),
        (earlier_item, "self.hidden"),
        (recurrent, "self.hidden"),
        (delayed, "self.queue"),
        (growing, "self.a"),
        (first_call, "self.calls"),
        (drawn_once, "self.hidden"),
        (scheduled_reversal, "self.calls"),
        (lambda m, x: x + torch.from_numpy(np.random.rand(3)), "np.random"),
        (lambda m, x: x if random.random() > 1e-9 else -x, "random"),
        (lambda m, x: -x if 0.3 < random.random() < 0.3001 else x, "random"),
        (lambda m, x: -x if random.randrange(10**9) == 5 else x, "random"),
        (lambda m, x: x * m.generator.random(), "self.generator"),
        (lambda m, x, count=itertools.count(): x * next(count), "state outside the module"),  # noqa: B008
    ],
)
def test_python_state_that_reaches_the_result_is_refused(function, cause):
    module = Net(function, calls=0, hidden=None, queue=[], a=torch.zeros(0))
    module.schedule, module.generator = types.SimpleNamespace(steps={"done": 0}), np.random.default_rng(0)
    module.steps = Steps()
    module.steps.own = np.int64(0)
    with refused(CoreError, f"depends on Python state that it changes: {cause}"):
        popxl.from_torch(module, XS[0])
    assert (module.calls, module.hidden, module.queue, module.schedule.steps) == (0, None, [], {"done": 0})
    assert CALLS == Steps.shared == module.steps.own == 0
    assert module.generator.random() == np.random.default_rng(0).random()


def test_numbers_that_pytorch_would_repeat_are_refused():
    def reseeded(m, x):
        torch.manual_seed(3)
        return x + torch.randn(3)

    with refused(CoreError, "seeds a generator to repeat random numbers"):
        popxl.from_torch(Net(reseeded), XS[0])


def test_a_generator_of_the_modules_own_is_refused():
    with refused(CoreError, "Leave out `generator`"):
        popxl.from_torch(Net(lambda m, x: x + torch.randn(3, generator=m.g), g=torch.Generator()), XS[0])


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
