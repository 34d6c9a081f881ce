"""`for_loop` and `cond`, compiled and eager."""

import pytest
import torch
from torch import nn

import poptorch
from popxl import editing
from tests.poptorch.models import EagerTwin, Function

X = torch.tensor([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]])


class Looping(nn.Module):
    """Nested loops and a branch, which capture weights and tensors, and overwrite buffers and their inputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.steps, self.seen = nn.Buffer(torch.zeros((), dtype=torch.int32)), nn.Buffer(torch.zeros(3))

    def remember(self, t):
        with torch.no_grad():
            self.seen[:2] += t[0, :2]

    def forward(self, x):
        total = x * 0

        def inner(y):
            y += x
            self.steps += 1
            total.add_(y)
            return y.tanh()

        def outer(y, unread):
            (y,) = poptorch.for_loop(2, inner, [self.norm(self.linear(y))])
            (y,) = poptorch.cond(self.steps % 4 == 0, self.linear, [y], lambda: y * self.seen.clone(), [])
            self.remember(y)
            return y, y.argmax(1)

        y, best = poptorch.for_loop(3, outer, [x, torch.zeros(2, dtype=torch.int32)])
        self.remember(x)
        (unchanged,) = poptorch.for_loop(0, inner, [x])
        return best.int(), unchanged, total, poptorch.identity_loss(y * x + total, "sum")


def test_training_through_loops_and_branches_matches_eager_pytorch():
    module = Looping()
    module.seen += 1
    twin, executor = EagerTwin(module), poptorch.trainingModel(module)
    x = X.clone()
    for _ in range(2):
        torch.testing.assert_close(executor(x), twin.step(X), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(module.state_dict(), twin.module.state_dict(), atol=1e-4, rtol=1e-4)
    assert (module.steps, module.norm.num_batches_tracked) == (12, 6)
    assert torch.equal(x, X)


def test_a_long_loop_stays_a_loop_and_draws_anew_at_each_iteration():
    def forward(x):
        def mark(row, count):
            return row + 1, poptorch.dynamic_update(count, torch.rand(1), 0, row, 1)

        return poptorch.for_loop(
            10, lambda *both: poptorch.for_loop(20, mark, list(both)), [x, torch.zeros(200)]
        )

    executor = poptorch.inferenceModel(Function(forward))
    rows, drawn = executor(torch.tensor([0]))
    assert (rows, len(drawn.unique())) == (200, 200)
    assert sum(len(graph.ops) for graph in editing.callees_first(executor.ir.main_graph)) < 60


def test_dropout_in_a_loop_has_the_same_masks_in_its_gradient():
    class Model(nn.Linear):
        def forward(self, x):
            (y,) = poptorch.for_loop(2, lambda y: nn.functional.dropout(y, 0.5), [self.bias * x[0]])
            return y, poptorch.identity_loss(y, "sum")

    module = Model(1, 200)
    nn.init.ones_(module.bias)
    y, _ = poptorch.trainingModel(module, optimizer=poptorch.optim.SGD(module.parameters(), 1))(
        torch.ones(1, 1)
    )
    assert y.unique().tolist() == [0, 4]
    assert 0.15 < (y > 0).float().mean() < 0.35
    torch.testing.assert_close(module.bias.detach(), 1 - y)


def test_only_one_branch_runs_and_its_writes_stay_local(capfd):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = nn.Buffer(torch.tensor([10.0]))

        def forward(self, condition, x):
            def then(a):
                a += self.kept.add_(1)
                return poptorch.ipu_print_tensor(a, "then"), self.kept

            return *poptorch.cond(condition, then, [x], lambda: (x, self.kept), []), x + self.kept

    executor = poptorch.inferenceModel(Model(), poptorch.Options().deviceIterations(3))
    x = torch.tensor([1.0, 2, 3])
    results = executor(torch.tensor([True, False, True]), x)
    assert [t.tolist() for t in results] == [[12, 2, 14], [11, 10, 11], [11, 12, 13]]
    assert x.tolist() == [1, 2, 3]
    assert capfd.readouterr().err.count("then:") == 2


def test_a_loop_may_overwrite_the_input_that_it_starts_from():
    def forward(x):
        row = x[0]
        with torch.no_grad():
            return poptorch.for_loop(3, lambda y: y + x.mul_(2) + row, [x])[0], row + 0

    x, eager = X.clone(), X.clone()
    torch.testing.assert_close((poptorch.inferenceModel(Function(forward))(x), x), (forward(eager), 8 * X))


class TwoIpus(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = poptorch.BeginBlock(nn.Linear(3, 3), "first", ipu_id=0)
        self.second = poptorch.BeginBlock(
            nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), "second", ipu_id=1
        )

    def forward(self, x):
        (y,) = poptorch.for_loop(3, lambda y: self.second(self.first(y).tanh()), [x])
        (y,) = poptorch.cond(y.sum() > -100, self.first, [y], torch.neg, [y])
        return y, poptorch.identity_loss(y * x, "sum")


def test_a_sharded_loop_spans_ipus_and_a_pipelined_one_cannot():
    module, x = TwoIpus(), torch.cat([X, X.sin()])
    twin = EagerTwin(module)
    with pytest.raises(poptorch.Error, match="Use ShardedExecution"):
        poptorch.inferenceModel(module)(x)
    executor = poptorch.trainingModel(
        module, poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    )
    torch.testing.assert_close(executor(x), twin.step(x))
    torch.testing.assert_close(module.state_dict(), twin.module.state_dict(), atol=1e-4, rtol=1e-4)
    assert [ipu.flops > 0 for ipu in executor.profile().ipus] == [True, True]


def leaking(x):
    made = []
    poptorch.for_loop(2, lambda y: made.append(y + 1) or y, [x])
    return made[0]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda x: poptorch.for_loop(2, lambda y: y[0], [x]),
            r"takes \(float32\[2, 3\]\).*not \(float32\[3\]\)",
        ),
        (lambda x: poptorch.cond(x[0, 0], lambda: x, [], lambda: x.half(), []), "must agree"),
        (lambda x: poptorch.cond(x[0, 0], lambda: x, [], lambda: (x, x), []), "must agree"),
        (leaking, "used outside it"),
    ],
)
def test_bodies_that_cannot_be_compiled(forward, message):
    with pytest.raises(poptorch.Error, match=message) as caught:
        poptorch.inferenceModel(Function(forward))(X)
    assert __file__ in caught.value.location


def test_bad_arguments():
    for inputs in (X, (X,), [1.0]):
        with pytest.raises(ValueError, match="list of tensors"):
            poptorch.for_loop(1, torch.neg, inputs)
    with pytest.raises(ValueError, match="must be lists"):
        poptorch.cond(X[0, 0], torch.neg, [X], torch.neg, X)
    with pytest.raises(poptorch.Error, match="at least 0"):
        poptorch.for_loop(-1, torch.neg, [X])
    with pytest.raises(poptorch.Error, match="one element"):
        poptorch.cond(X, torch.neg, [X], torch.neg, [X])
