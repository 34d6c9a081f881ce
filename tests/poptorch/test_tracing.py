"""What `forward` may do while it is traced: Python state, dtypes, devices, losses and errors."""

import copy
import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.nn import functional as F

import poptorch
import popxl
from poptorch.tracing import Tracer


class Model(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def traced(module, *inputs, options=None, training=False):
    def call(module, tensors):
        result = module(*tensors)
        return list(result) if isinstance(result, tuple) else [result]

    named = {f"input/{index}": t for index, t in enumerate(inputs)}
    return Tracer()(module, call, named, options or poptorch.Options(), training, popxl.Ir())


def line_in(function, offset=0):
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}"


def warnings_in(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)


def test_forward_runs_once_and_keeps_its_python_effects(caplog):
    seen, events = [], []

    def forward(self, x):
        events.append(poptorch.isRunningOnIpu())
        seen.extend([tuple(x.shape), x])
        before = x + self.steps
        self.steps += 1
        self.steps[0] *= 5
        scratch = self.steps.clone()
        scratch[1:] += x[0]
        self.inner.calls += int((torch.tensor([1, 2]) * torch.arange(2)).sum()) // 2
        self.inner.last, self.inner.state = x * 2, self.inner.state + x
        if self.cache.length != len(x):
            self.cache.length, self.cache.table = len(x), torch.arange(len(x))
        self.total += x.sum()
        return before, x + self.steps, scratch, self.cache.table * int(self.steps[0]), self.total

    module = Model(
        forward,
        steps=torch.zeros(2),
        inner=Model(None, calls=0, state=torch.zeros(2)),
        cache=Model(None, length=0, table=None),
        total=nn.Buffer(torch.zeros(())),
    )
    executor, x = poptorch.inferenceModel(module), torch.tensor([2.0, 3.0])
    with (
        poptorch.registerPreCompileHook(lambda: events.append("first")),
        poptorch.registerPreCompileHook(lambda: events.append(poptorch.isRunningOnIpu())),
        poptorch.registerPostCompileHook(lambda: events.append("last")),
    ):
        for total in (5, 10):
            assert [t.tolist() for t in executor(x)] == [[2, 3], [7, 4], [5, 3], [0, 5], total]
    assert events == ["first", False, True, "last"]
    assert module.steps.tolist() == [5, 1]
    assert line_in(forward, 4) in warnings_in(caplog)
    assert "assigns self.inner.state," in warnings_in(caplog)
    assert (seen, module.inner.calls, hasattr(module.inner, "last")) == ([(2,)], 1, False)
    assert (module.cache.length, module.cache.table) == (0, None)  # or the next trace would find half a cache
    with pytest.raises(RuntimeError, match="callable"):
        poptorch.registerPostCompileHook(3)


def test_types_and_devices_that_eager_pytorch_refuses(monkeypatch):
    # torch.compile turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def forward(self, x, labels):
        half, image = x.half(), x.reshape(1, 2, 2, 2)
        assert (x.dtype, labels.dtype, x.double().dtype) == (torch.float32, torch.int32, torch.float32)
        filled = torch.zeros(4, dtype=torch.int32, device="ipu")
        filled[labels] = x.argmax(1)
        return (
            self.linear(half),
            self.conv(image.half()),
            self.narrow_conv(image),
            self.norm(half),
            self.narrow_norm(x),
            self.batch_norm(half),
            self.wide(x.to(torch.float64)) + self.table,
            half @ self.linear.weight,
            F.one_hot(labels, 4) + 0 * F.one_hot(torch.arange(2, dtype=torch.int32), 4),
            x.gather(1, labels[:, None]),
            x.scatter(1, labels[:, None], 7.0),
            F.cross_entropy(half, labels, weight=torch.ones(4, device=torch.device("ipu:0"))),
            filled.to("ipu").ipu(),
            torch.distributions.Normal(x, 2.0).log_prob(x * 2),
            self.gru(half)[0],
            x[:0],
        )

    torch.manual_seed(0)
    conv, norm = nn.Conv2d(2, 2, 1), nn.LayerNorm(4)
    m = Model(
        forward,
        linear=nn.Linear(4, 4),
        conv=conv,
        gru=nn.GRU(4, 2),
        narrow_conv=copy.deepcopy(conv).half(),
        norm=norm,
        narrow_norm=copy.deepcopy(norm).half(),
        batch_norm=nn.BatchNorm1d(4).eval(),
        wide=nn.Linear(4, 4).double(),
        table=torch.from_numpy(np.arange(4.0)),
    )
    x, labels = torch.randn(2, 4), torch.tensor([3, 1])
    results = poptorch.inferenceModel(m)(x.double(), labels)
    image = x.reshape(1, 2, 2, 2)
    expected = [
        m.linear(x).half(),
        conv(image).half(),
        conv(image),
        norm(x).half(),
        norm(x),
        m.batch_norm(x).half(),
        (m.wide(x.double()) + m.table).float(),
        x @ m.linear.weight,
        F.one_hot(labels, 4).int(),
        x.gather(1, labels[:, None]),
        x.scatter(1, labels[:, None], 7.0),
        F.cross_entropy(x, labels).half(),
        torch.zeros(4, dtype=torch.int64).index_put((labels,), x.argmax(1)).int(),
        torch.distributions.Normal(x, 2.0).log_prob(x * 2),
        m.gru(x)[0].half(),
        x[:0],
    ]
    torch.testing.assert_close(list(results), expected, atol=1e-2, rtol=1e-2)
    assert m.wide.weight.dtype is torch.float64
    assert torch.distributions.Distribution._validate_args


def test_inference_leaves_out_dropout_but_not_batch_statistics(caplog):
    def forward(self, x):
        rows = self.norm(F.alpha_dropout(self.dropout(x * 1), 0.5, self.training))
        return self.attention(rows, rows, rows, need_weights=False)[0], F.dropout1d(x, 0.5, self.training)

    attention = nn.MultiheadAttention(4, 2, dropout=0.5)
    module = Model(forward, dropout=nn.Dropout(0.5, True), norm=nn.BatchNorm1d(4), attention=attention)
    x = torch.randn(6, 4)
    results = poptorch.inferenceModel(module)(x)
    module.eval().norm.train()
    torch.testing.assert_close(results, module(x), atol=1e-5, rtol=1e-5)
    assert f"dropout at {line_in(forward, 1)}" in warnings_in(caplog)
    assert f"batch norm at {line_in(forward, 1)}" in warnings_in(caplog)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_the_gradient_is_that_of_the_last_mark(caplog):
    def forward(self, x, y):
        out = self.same(Reversed.apply(self.linear(x.half()).float()))
        out.register_hook(lambda gradient: gradient / 2)
        with torch.no_grad():
            scale = out.abs().mean()
        parts = F.multi_margin_loss(out, y.long()) + nn.L1Loss()(out, x) * scale + out.detach().sum()
        loss = poptorch.identity_loss(parts[None], "sum")
        if poptorch.isRunningOnIpu():
            loss *= 2
        return loss

    module, x, y = Model(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3).half(), torch.tensor([0, 2])
    module.same = nn.Identity()
    module.same.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 3,))
    reference = copy.deepcopy(module).half()
    (loss := reference(x, y)).backward()
    expected = module.linear.weight.detach() - reference.linear.weight.grad
    executor = poptorch.trainingModel(module, optimizer=torch.optim.SGD(module.parameters(), lr=1))
    torch.testing.assert_close(executor(x, y), 2 * loss, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(module.linear.weight.detach(), expected, atol=1e-2, rtol=1e-2)
    assert f"arithmetic at {line_in(forward, 8)}" in warnings_in(caplog)


def test_identity_loss_in_eager_pytorch():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    results = [poptorch.identity_loss(x, reduction) for reduction in ("sum", "mean", "none")]
    assert [t.tolist() for t in results] == [3, 1.5, [1, 2]]
    assert results[2].data_ptr() != x.data_ptr()
    assert all(t.requires_grad for t in results)
    with pytest.raises(AssertionError, match="'max'"):
        poptorch.identity_loss(x, "max")
    with pytest.raises(poptorch.Error, match="tensor"):
        poptorch.identity_loss(1.0, "sum")


def test_just_one_loss_of_one_element_must_remain(caplog):
    def two(self, x):
        first = F.mse_loss(x, x * 2)
        return first + F.l1_loss(x, x * 3)

    def unreturned(self, x):
        F.huber_loss(x, x * 2)
        return x

    x = torch.ones(2)
    with pytest.raises(poptorch.Error, match="2 losses") as raised:
        traced(Model(two), x, training=True)
    assert all(line_in(two, offset) in str(raised.value) for offset in (1, 2))
    with pytest.raises(poptorch.Error, match="no loss"):
        traced(Model(lambda self, x: x.sum()), x, training=True)
    with pytest.raises(poptorch.Error, match=r"shape \(2,\)"):
        traced(Model(lambda self, x: poptorch.identity_loss(x, "none")), x, training=True)
    assert traced(Model(two), x).loss is None
    found = traced(Model(unreturned), x, training=True)
    assert found.model.outputs[found.loss].shape == ()
    assert not warnings_in(caplog)


def rebinds(self, x):
    self.total = self.total + x


def deletes(self, x):
    del self.total


def writes_a_constant(self, x):
    self.steps += x


def branches(self, x):
    return x if x.sum() > 0 else -x


def reads_a_number(self, x):
    return x * x.sum().item()


def has_an_unknown_shape(self, x):
    return x[x > 0]


def packs(self, x):
    return nn.utils.rnn.pack_padded_sequence(x[:, None], [2]).data


def is_not_supported(self, x):
    return torch.linalg.eigvalsh(x[:, None] * x)


def multiplies_badly(self, x):
    return F.linear(x[None], torch.ones(3, 3))


def raises(self, x):
    raise NotImplementedError("mine")


@pytest.mark.parametrize(
    ("function", "kind", "text"),
    [
        (rebinds, poptorch.Error, "rebinds total"),
        (deletes, poptorch.Error, "deletes total"),
        (writes_a_constant, poptorch.Error, "register_buffer"),
        (branches, poptorch.Error, "value"),
        (reads_a_number, poptorch.Error, "value"),
        (has_an_unknown_shape, poptorch.Error, "value"),
        (packs, poptorch.Error, "packed sequence"),
        (is_not_supported, poptorch.Error, "eig"),
        (multiplies_badly, RuntimeError, r"^mat1 and mat2 shapes cannot be multiplied \(1x2 and 3x3\)$"),
        (raises, NotImplementedError, "^mine$"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_module_as_it_was(function, kind, text, capfd):
    def forward(self, x):
        self.calls += 1
        self.steps += 1
        return x if (result := function(self, x)) is None else result

    total, hooks = nn.Buffer(torch.zeros(2)), []
    module = Model(forward, total=total, steps=torch.zeros(2), calls=0)
    with poptorch.registerPostCompileHook(lambda: hooks.append(1)), pytest.raises(kind, match=text) as raised:
        traced(module, torch.ones(2))
    assert type(raised.value) is kind
    if kind is poptorch.Error and function is not deletes:
        assert raised.value.location == line_in(function, 1)
    assert module.total is total
    assert (module.calls, module.steps.tolist(), hooks) == (0, [0, 0], [1])
    assert not poptorch.isRunningOnIpu()
    assert "Traceback" not in capfd.readouterr().err


def test_a_module_with_no_data_is_traced():
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(2**24, 2**14), nn.Linear(2**14, 2**24))
    module[1].weight = module[0].weight
    model = traced(module, torch.zeros(2, dtype=torch.int32, device="meta")).model
    assert {name: t.shape for name, t in model.weight_inputs.items()} == {
        "0.weight": (2**24, 2**14),
        "1.bias": (2**24,),
    }
    assert module[0].weight.is_meta
    assert not isinstance(module[0].weight, FakeTensor)
