"""PopTorch's own ops, compiled and eager."""

import collections
import itertools

import pytest
import torch
from torch import nn

import poptorch
import popxl
from poptorch import MatMulSerializationMode as Split
from poptorch import OverlapMode
from popxl import editing, ops
from tests.poptorch.models import EagerTwin, Function, logged

X = torch.arange(12.0).reshape(2, 6) / 10
START = torch.tensor([4])
OVERLAP = OverlapMode.OverlapAccumulationLoop


@popxl.stand_in("ScaledPair", domain="tests.poptorch")
def scaled_pair(x, count, *, scales, label):
    assert label == "pair"
    return x * x * scales[0], count + 1


def pair(x, count):
    attributes = {"scales": (3.0, 4.0), "label": "pair"}
    return poptorch.custom_op([x, count], "ScaledPair", "tests.poptorch", 1, [x, count], attributes)


def ops_of(executor):
    return [op for graph in editing.callees_first(executor.ir.main_graph) for op in graph.ops]


def compiled(module, *inputs, options=None):
    executor = poptorch.inferenceModel(module if isinstance(module, nn.Module) else Function(module), options)
    executor.compile(*inputs)
    return executor


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.w = nn.Parameter(torch.randn(6, 4))
        self.hint = poptorch.Attribute(serialise={"factor": "2"})

    def forward(self, x, start):
        self.hint.__enter__()
        products = [poptorch.serializedMatMul(x, self.w, mode, 2, True) for mode in Split]
        self.hint.__exit__(None, None, None)
        vector = poptorch.serializedMatMul(x[0], self.w[None], Split.ReducingDim, 3)
        window = poptorch.dynamic_slice(self.w, 0, start - 3, 5, 2).clone()
        updated = poptorch.dynamic_update(self.w, window.sin(), -2, start, 3)
        squares, following = pair(poptorch.recomputationCheckpoint(poptorch.nop(products[0])), start)
        printed = poptorch.ipu_print_tensor(self.w[0, :2] * 0 + x[0, 1:3], "shown")
        poptorch.ipu_print_tensor(x, "unused")
        results = [*products, vector, window, updated, squares, printed]
        return (
            *results,
            following.int(),
            poptorch.identity_loss(sum(t.square().sum() for t in results), "none"),
        )


def test_values_and_gradients_are_the_same_compiled_and_eager(capfd):
    module = Everything()
    twin, executor = EagerTwin(module), poptorch.trainingModel(module)
    w, expected = module.w.detach().clone(), twin.step(X, START)
    assert not capfd.readouterr().err
    torch.testing.assert_close(executor(X, START), expected)
    torch.testing.assert_close(module.w, twin.module.w, rtol=1e-4, atol=1e-4)
    assert "shown: (0.100, 0.200)\nshown_gradient: (0.200, 0.400)\n" in (err := capfd.readouterr().err)
    assert "unused" not in err
    *_, window, updated, squares, _, following, _ = expected
    torch.testing.assert_close((window, updated[[4, 5, 0]], updated[1:4]), (w[1::2], w[1::2].sin(), w[1:4]))
    torch.testing.assert_close((squares, int(following)), (3 * (X @ w) ** 2, 5))


def test_the_gradient_of_a_custom_op_in_eager_pytorch():
    x = X.clone().requires_grad_()
    pair(x, START)[0].sum().backward()
    torch.testing.assert_close(x.grad, 6 * X)


def test_windows_pieces_and_the_decoder():
    torch.manual_seed(0)
    log_probs, lengths = torch.randn(3, 2, 3).log_softmax(2), torch.tensor([3, 2])
    large = torch.tensor([[4e4, 4e4, -4e4, -3e4]]).half()

    def forward(x, start, log_probs, lengths, large):
        ones = torch.ones_like(large).T
        sums = [poptorch.serializedMatMul(large, ones, Split.ReducingDim, 4, keep) for keep in (False, True)]
        decoded = poptorch.ctc_beam_search_decoder(log_probs, lengths, beam_width=20, top_paths=2)
        return poptorch.dynamic_slice(x, 1, start, 4, 1), sums, decoded

    executor = poptorch.inferenceModel(Function(forward))
    window, sums, decoded = executor(X, START, log_probs, lengths, large)
    eager = forward(X, START, log_probs, lengths, large)
    torch.testing.assert_close((window, eager[0], decoded), (X[:, [4, 5, 0, 1]], X[:, 4:], eager[2]))
    assert [float(t) for t in sums] == [float("inf"), 1e4]
    assert sum(op.is_a(ops.matmul) for op in ops_of(executor)) == 8
    totals = collections.Counter()
    for path in itertools.product(range(3), repeat=3):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] += float(log_probs[range(3), 0, path].sum().exp())
    for (labels, total), score, length, found in zip(
        totals.most_common(2), *(t[0] for t in decoded), strict=True
    ):
        assert (tuple(found[:length].tolist()), float(score.exp())) == (
            labels,
            pytest.approx(total, rel=1e-5),
        )
    with pytest.raises(poptorch.Error, match="a start on axis 1"):
        executor(X, START + 2, log_probs, lengths, large)


def test_a_cpu_op_runs_at_each_execution_with_the_hosts_weights():
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(6, 2)
            self.on_host = poptorch.CPU(self.host_part, "host")

        def host_part(self, x, ids):
            calls.append(x.clone())
            if ids.sum() > 100:
                raise KeyError("from the host")
            return super().forward(x), (ids.long() * 2).repeat(1 + (ids.sum() < 0)), x.half() > 0.5

        def forward(self, x, ids):
            y, ids, mask = self.on_host(x + 1, ids)
            (ids,) = poptorch.for_loop(2, poptorch.CPU(torch.neg, "loop"), [ids + 1])
            return y * 2, ids.int(), mask

    calls, module = [], Model()
    x, ids = torch.randn(6, 6), torch.arange(6, dtype=torch.int32)
    executor = compiled(module, x, ids, options=poptorch.Options().deviceIterations(3).replicationFactor(2))
    assert [t.tolist() for t in calls] == [[[0] * 6]]
    results = executor(x, ids)
    torch.testing.assert_close(torch.cat(calls[1:]), x + 1)
    torch.testing.assert_close(results, module(x, ids))
    with pytest.raises(KeyError, match="from the host"):
        executor(x, ids + 100)
    with pytest.raises(poptorch.Error, match="but at compilation"):
        executor(x, -ids)
    torch.testing.assert_close(executor(x, ids), results)
    with pytest.raises(poptorch.Error, match="only an inference model"):
        poptorch.trainingModel(module)(x, ids)


def test_hints_reach_the_ops_that_they_are_about(caplog):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first, self.second = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4)
            self.conv, self.back = nn.Conv1d(2, 2, 1), nn.ConvTranspose1d(2, 2, 1)

        def forward(self, ids):
            x = self.first(poptorch.set_available_memory(self.table(ids), 0.1))
            x = poptorch.set_available_memory((x + self.second(x)).reshape(1, 2, 4), 0.2)
            with poptorch.MultiConv().availableMemoryProportions([0.3, 0.4]).partialsTypes(torch.half):
                both = self.conv(x), self.back(x)
            return *both, poptorch.set_available_memory(ids, 0.5).int()

    module, ids = Model(), torch.tensor([1, 4])
    executor = compiled(module, ids)
    torch.testing.assert_close(executor(ids), module(ids))
    hinted = [op.attributes for op in ops_of(executor) if "available_memory_proportion" in op.attributes]
    assert [each["available_memory_proportion"] for each in hinted] == [0.1, None, 0.2, 0.3, 0.4]
    assert [each["partials_type"] for each in hinted[3:]] == [popxl.float16] * 2
    assert logged(caplog, "has no effect") == 1


def test_a_memory_proportion_moves_the_estimate():
    def estimate(proportion):
        x = torch.empty(2048, 2048)
        return compiled(lambda x: poptorch.set_available_memory(x @ x, proportion), x).profile()

    tight, loose = estimate(0.05), estimate(0.9)
    assert tight.ipus[0].peak_bytes < loose.ipus[0].peak_bytes
    assert tight.cycles > loose.cycles


def test_checkpoints_move_the_estimate():
    class Chain(nn.Linear):
        def forward(self, x, every):
            for step in range(1, 17):
                x = (x * self.bias).sin()
                x = poptorch.recomputationCheckpoint(x) if step % every == 0 else x
            return poptorch.identity_loss(x, "sum")

    def peak(every):
        options = poptorch.Options().useOfflineIpuTarget()
        options._Popart.set("autoRecomputation", 4)
        executor = poptorch.trainingModel(Chain(1, 1024), options)
        executor.compile(torch.empty(1024, 1024), every)
        return executor.profile().ipus[0].peak_bytes

    assert peak(4) < 0.7 * peak(16)


def test_checkpoints_keep_the_form_of_their_arguments():
    assert poptorch.recomputationCheckpoint(X) is X
    assert poptorch.recomputationCheckpoint([X, X]) == [X, X]
    assert poptorch.recomputationCheckpoint(X, (X,)) == (X, (X,))


def overlap_options():
    options = poptorch.Options().deviceIterations(2).setExecutionStrategy(poptorch.ShardedExecution())
    options.TensorLocations.numIOTiles(32)
    return options


def test_overlap_marks_reach_the_plan():
    def forward(x, pair):
        x = poptorch.set_overlap_for_input(x, OverlapMode.NoOverlap)
        ids, y = poptorch.set_overlap_for_input(pair, OVERLAP)
        return x + 1, poptorch.set_overlap_for_output({"sum": x * ids + y}, OVERLAP)

    inputs = X, (X.long(), X)
    executor = compiled(forward, *inputs, options=overlap_options())
    torch.testing.assert_close(executor(*inputs), forward(*inputs))
    transfers = [op for op in ops_of(executor) if op.family is editing.Family.HOST_TRANSFER]
    assert collections.Counter({op.channel: op.tile_set for op in transfers}.values()) == {
        "io": 3,
        "compute": 2,
    }


def nested_multi_conv(x):
    with poptorch.MultiConv(), poptorch.MultiConv():
        return x


def multi_conv(x, count=0):
    with poptorch.MultiConv().availableMemoryProportions([0.1, 0.2]):
        return [torch.conv1d(x[None], x[None]) for _ in range(count)]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: poptorch.set_overlap_for_input(x + 1, OVERLAP), "directly to an input"),
        (lambda x: poptorch.set_overlap_for_input(x, OVERLAP) + x, "only use"),
        (lambda x: poptorch.set_overlap_for_output(x + 1, OVERLAP) + 1, "must return what"),
        (lambda x: (y := x + 1, poptorch.set_overlap_for_output(y, OVERLAP)), "returned twice"),
        (nested_multi_conv, "inside another"),
        (multi_conv, "must have a convolution"),
        (lambda x: multi_conv(x, 1), "2 values for 1"),
        (lambda x: poptorch.serializedMatMul(x, x.T, Split.ReducingDim, 4), "6 of ReducingDim into 4"),
        (lambda x: poptorch.custom_op([x], "Gone", "acme", 1, [x]), "Gone of the domain acme"),
        (lambda x: poptorch.custom_op([x], "ScaledPair", "tests.poptorch", 1, [x]), "ScaledPair failed"),
    ],
)
def test_errors_at_compilation_name_the_line(forward, message):
    with pytest.raises(poptorch.Error, match=message) as caught:
        compiled(forward, X, options=overlap_options())
    assert __file__ in caught.value.location


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (poptorch.Error, lambda: poptorch.nop(1.0)),
        (poptorch.Error, lambda: poptorch.ipu_print_tensor([X])),
        (poptorch.Error, lambda: poptorch.ipu_print_tensor(X, float_format="wide")),
        (poptorch.Error, lambda: poptorch.set_available_memory(X, 2.0)),
        (poptorch.Error, lambda: poptorch.set_overlap_for_input(1, OVERLAP)),
        (poptorch.Error, lambda: poptorch.dynamic_slice(X, 1, 0, 1, 1)),
        (poptorch.Error, lambda: poptorch.dynamic_slice(X, 1, START, 0, 1)),
        (poptorch.Error, lambda: poptorch.dynamic_slice(X, 1, START, 1, 0)),
        (poptorch.Error, lambda: poptorch.dynamic_slice(X, 1, START, START, 1)),
        (poptorch.Error, lambda: poptorch.dynamic_slice(X, 1, START.float(), 1, 1)),
        (poptorch.Error, lambda: poptorch.dynamic_update(X, X[0], 1, START, 6)),
        (poptorch.Error, lambda: poptorch.dynamic_update(X, X.half(), 1, START, 6)),
        (poptorch.Error, lambda: poptorch.dynamic_update(X, X, 1, START + 2, 6)),
        (poptorch.Error, lambda: poptorch.ctc_beam_search_decoder(X, START)),
        (poptorch.Error, lambda: poptorch.custom_op([X], "Gone", "acme", 1, [X])),
        (ValueError, lambda: poptorch.custom_op([X], "Gone", "acme", 1, [X], {"mixed": [1, 2.0]})),
        (ValueError, lambda: poptorch.custom_op([X], "Gone", "acme", 1, [X], {"text": "é"})),
        (ValueError, lambda: poptorch.recomputationCheckpoint([X, 1])),
        (ValueError, lambda: poptorch.MultiConv().partialsTypes([torch.int32])),
        (ValueError, lambda: poptorch.MultiConv().enableConvDithering("yes")),
        (AssertionError, lambda: poptorch.MultiConv().availableMemoryProportions("all")),
        (AssertionError, lambda: poptorch.MultiConv().planType("serial")),
        (AssertionError, lambda: poptorch.MultiConv().perConvReservedTiles(0.5)),
        (AssertionError, lambda: poptorch.MultiConv().cycleBackOff("none")),
        (AssertionError, lambda: poptorch.serializedMatMul(X, X.T, "ReducingDim", 2)),
        (AssertionError, lambda: poptorch.serializedMatMul(X, X.T, Split.ReducingDim, 2.0)),
    ],
)
def test_bad_arguments(error, call):
    with pytest.raises(error):
        call()
