"""Each optimiser against its formula, and what passes between a torch optimiser and the device."""

import copy
import gc
import io
import math
import pickle
import warnings

import pytest
import torch
from torch import nn

import poptorch
from poptorch import optim


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.a, self.b, self.c = (nn.Parameter(torch.randn(3, generator=generator)) for _ in "abc")
        self.traces = TRACES.append

    def forward(self, x):
        self.traces(1)
        return poptorch.identity_loss((x * self.a * self.b + self.c) ** 2, "mean")


TRACES = []
DATA = torch.randn(8, 4, 3, generator=torch.Generator().manual_seed(1))


class Formula:
    """The documented updates in float64, with the values that an optimiser has at each step."""

    def __init__(self):
        self.net, self.state, self.t = Net().double(), {}, 0

    def step(self, x, optimizer, net):
        self.t += 1
        grads = torch.autograd.grad(self.net(x.double()), list(self.net.parameters()))
        TRACES.pop()
        limit = getattr(optimizer, "max_grad_norm", math.inf)
        factor = min(1, limit / torch.cat(grads).norm().item())
        for (name, w), g in zip(self.net.named_parameters(), grads, strict=True):
            own = (h for h in optimizer.param_groups if any(p is net._parameters[name] for p in h["params"]))
            h = next(own, optimizer.defaults)
            g = g * factor * (-1 if h.get("maximize") else 1)
            w.data -= self.change(w.data, g, self.state.setdefault(name, {}), h, optimizer)

    def change(self, w, g, s, h, optimizer):
        lr, decay = float(h["lr"]), h["weight_decay"] * w
        is_lamb = isinstance(optimizer, optim.LAMB)
        if not (is_lamb or isinstance(optimizer, torch.optim.AdamW)):
            g, decay = g + decay, 0
        if isinstance(optimizer, torch.optim.SGD):
            s["v"] = h["momentum"] * s.get("v", 0) + (1 - h["dampening"]) * g
            return lr * (g + h["momentum"] * s["v"] if h["nesterov"] else s["v"])
        if isinstance(optimizer, torch.optim.RMSprop):
            is_tf, alpha = getattr(optimizer, "use_tf_variant", False), h["alpha"]
            s["s"] = alpha * s.get("s", float(is_tf)) + (1 - alpha) * g * g
            s["mean"] = alpha * s.get("mean", 0) + (1 - alpha) * g
            spread = s["s"] - h["centered"] * s["mean"] ** 2
            u = lr * g / (spread + h["eps"]).sqrt() if is_tf else g / (spread.sqrt() + h["eps"])
            s["p"] = h["momentum"] * s.get("p", 0) + u
            return s["p"] if is_tf else lr * s["p"]
        beta1, beta2 = h["betas"]
        m = s["m"] = beta1 * s.get("m", 0) + (1 - beta1) * g
        v = s["v"] = beta2 * s.get("v", 0) + (1 - beta2) * g * g
        if not is_lamb or optimizer.bias_correction:
            m, v = m / (1 - beta1**self.t), v / (1 - beta2**self.t)
        u = m / (v.sqrt() + h["eps"]) + decay
        size = min(w.norm(), h["max_weight_norm"]) if is_lamb else 0
        return lr * u * (size / u.norm() if size else 1)

    def check(self, net, tolerance=2e-5):
        for actual, expected in zip(net.parameters(), self.net.parameters(), strict=True):
            torch.testing.assert_close(
                actual.detach().double(), expected.data, atol=tolerance, rtol=tolerance
            )


def grouped(net, **first):
    """`c` is in no group."""
    return [{"params": [net.a], "lr": 0.03, "weight_decay": 0.2, **first}, {"params": [net.b]}]


def accumulating():
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    return options


def said(caplog, words=""):
    return sum(words in record.getMessage() for record in caplog.records if record.name == "poptorch::python")


# The class, its arguments, those of the first group, what changes in that group midway, and the names of the state.
ADAM = ["Accl1___", "Accl2___", "Step___"]
RULES = {
    "dampened": (optim.SGD, {"dampening": 0.4, "loss_scaling": 8}, {}, {"dampening": 0.1}, []),
    "combined": (
        optim.SGD,
        {
            "momentum": 0.8,
            "dampening": 0.2,
            "use_combined_accum": True,
            "max_grad_norm": 0.5,
            "loss_scaling": 4,
        },
        {"velocity_scaling": 16, "maximize": True},
        {"velocity_scaling": 3, "momentum": 0.5},
        ["Accl___"],
    ),
    "nesterov": (torch.optim.SGD, {"momentum": 0.7, "nesterov": True}, {}, {"weight_decay": 0}, None),
    "adam": (optim.Adam, {"max_grad_norm": 1.0, "maximize": True}, {"betas": (0.5, 0.7)}, {"eps": 0.1}, ADAM),
    "adamw": (optim.AdamW, {"bias_correction": False}, {}, {"betas": (0.6, 0.9)}, ADAM),
    "plain adamw": (torch.optim.AdamW, {}, {"lr": torch.tensor(0.02)}, {}, None),
    "rmsprop": (
        optim.RMSprop,
        {"momentum": 0.5, "centered": True, "alpha": 0.9},
        {},
        {"alpha": 0.7},
        ["Accl1___", "Accl2___", "Accl3___"],
    ),
    "tf rmsprop": (
        optim.RMSprop,
        {"momentum": 0.5, "use_tf_variant": True},
        {},
        {},
        ["Accl1___", "Accl3___"],
    ),
    "lamb": (optim.LAMB, {}, {"max_weight_norm": 0.5}, {"max_weight_norm": 0}, ADAM),
    "biased lamb": (optim.LAMB, {"bias_correction": False}, {}, {}, ADAM[:2]),
}


@pytest.mark.parametrize("rule", RULES)
def test_follows_its_formula_with_groups_and_a_scheduler(rule, caplog):
    kind, arguments, first, changes, prefixes = copy.deepcopy(RULES[rule])
    net, formula = Net(), Formula()
    optimizer = kind(grouped(net, **first), lr=0.05, **arguments)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    executor, before = poptorch.trainingModel(net, accumulating(), optimizer), len(TRACES)
    for step, x in enumerate(DATA[:6]):
        executor(x)
        formula.step(x, optimizer, net)
        formula.check(net)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scheduler.step()
        if step == 2:
            optimizer.param_groups[0].update(changes)
            for name in {"loss_scaling", "max_grad_norm"} & arguments.keys():
                setattr(optimizer, name, arguments[name] * 4)
        executor.setOptimizer(optimizer)
    assert len(TRACES) == before + 1
    assert said(caplog, "the optimiser lacks c.") == 1
    assert said(caplog, "bias_correction=False") == (rule == "adamw")
    assert said(caplog) == 1 + (rule == "adamw")
    saved = optimizer.state_dict()
    if prefixes is None:
        assert "ipu_state" not in saved
        assert said(caplog, "lacks the state on the device") == 1
        return
    assert set(saved["ipu_state"]) == {prefix + name for prefix in prefixes for name in "abc"}
    assert saved["ipu_param"]["lossScaling_FLOAT"] == optimizer.loss_scaling
    assert saved["ipu_param"]["learningRate___specific___b"] == pytest.approx(0.05 * 0.8**6)


@pytest.mark.parametrize("rule", ["combined", "adam"])
def test_a_state_dict_resumes_exactly(rule):
    kind, arguments, first, *_ = RULES[rule]
    net, other = Net(), Net()
    optimizer = kind(grouped(net, **first), lr=0.05, **arguments)
    executor = poptorch.trainingModel(net, optimizer=optimizer)
    assert optimizer.state_dict()["ipu_state"] is optimizer.state_dict()["ipu_param"] is None
    for x in DATA[:2]:
        executor(x)
    torch.save([net.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    expected = [executor(x).item() for x in DATA[2:5]]

    executor.load_state_dict(weights)
    optimizer.param_groups[0]["lr"] = optimizer.loss_scaling = 7.0
    executor.setOptimizer(optimizer)
    optimizer.load_state_dict(state)
    assert [executor(x).item() for x in DATA[2:5]] == expected

    fresh = kind(grouped(other, lr=1.0), lr=0.05, **arguments)
    other.load_state_dict(weights)
    fresh.load_state_dict(state)
    resumed = poptorch.trainingModel(other, optimizer=fresh)
    assert [resumed(x).item() for x in DATA[2:5]] == expected


def test_the_state_outlives_programs_executors_and_optimisers(caplog):
    net, formula = Net(), Formula()
    optimizer = optim.Adam(net.parameters(), lr=0.1)
    executor = poptorch.trainingModel(net, optimizer=optimizer)

    def step(index):
        executor(DATA[index])
        formula.step(DATA[index], optimizer, net)
        formula.check(net)

    step(0)
    executor.detachFromDevice()
    assert optimizer.state_dict()["ipu_state"]["Step___a"] == 1
    executor.setOptimizer(optimizer := optim.Adam(net.parameters(), lr=0.02, weight_decay=0.1))
    step(1)
    with pytest.raises(poptorch.Error, match="compiled for Adam, so it cannot take AdamW"):
        executor.setOptimizer(optim.AdamW(net.parameters()))
    with pytest.raises(ValueError, match="already compiled"):
        executor.setOptimizer(optim.Adam(net.parameters(), accum_type=torch.float16))
    with pytest.raises(ValueError, match="eps must be finite"):
        executor.setOptimizer(optim.Adam([{"params": net.parameters(), "eps": math.nan}]))
    assert executor._optimizer is optimizer

    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved | {"ipu_state": {"Accl1___a": torch.zeros(2)}, "ipu_param": None})
    with pytest.raises(poptorch.Error, match=r"Accl1___a has the shape \(3,\)"):
        executor(DATA[2])
    optimizer.load_state_dict(
        saved | {"ipu_state": {"Accl1___a": torch.zeros(3), "Accl1___z": torch.zeros(3)}}
    )
    formula.state["a"]["m"] = 0
    step(2)
    assert said(caplog, "no state named Accl1___z") == 1

    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        torch.testing.assert_close(twin.state_dict()["ipu_state"], optimizer.state_dict()["ipu_state"])
    executor.destroy()
    assert optimizer.state_dict()["ipu_state"]["Step___a"] == 3
    step(3)
    executor = None
    gc.collect()
    assert optimizer.state_dict()["ipu_state"]["Step___a"] == 4
    executor = poptorch.trainingModel(net, optimizer=optimizer)
    step(4)


def test_values_wait_for_set_optimizer_and_only_new_state_recompiles(caplog):
    net, formula = Net(), Formula()
    optimizer = optim.SGD(net.parameters(), lr=0.05)
    sent = copy.copy(optimizer)
    sent.param_groups = [dict(optimizer.param_groups[0])]
    executor, before = poptorch.trainingModel(net, optimizer=optimizer), len(TRACES)
    optimizer.param_groups[0].update(lr=0.1, weight_decay=0.3, dampening=0.5, colour="red")
    optimizer.size = 1
    for x in DATA[:2]:
        executor(x)
        formula.step(x, sent, net)
    assert said(caplog, "until setOptimizer is called") == 1
    for x in DATA[2:4]:
        executor.setOptimizer(optimizer)
        executor(x)
        formula.step(x, optimizer, net)
    formula.check(net)
    assert said(caplog, "optimizer attribute size") == said(caplog, "group 0 attribute colour") == 1
    assert (len(TRACES), optimizer.state_dict()["ipu_state"]) == (before + 1, {})

    formula.state.clear()  # the new velocity starts at 0
    for x, momentum in zip(DATA[4:], (0.9, 0.5, 0, 0.9), strict=True):
        optimizer.param_groups[0]["momentum"], optimizer.max_grad_norm = momentum, 0.3
        executor.setOptimizer(optimizer)
        executor(x)
        formula.step(x, optimizer, net)
    formula.check(net)
    assert len(TRACES) == before + 2


def test_float16_accumulators_keep_a_running_mean():
    net, formula, options = Net(), Formula(), poptorch.Options()
    options.Training.gradientAccumulation(4)
    half = torch.float16
    x = DATA[0, :1].repeat(4, 1)
    largest = torch.cat(torch.autograd.grad(net(x), list(net.parameters()))).abs().max().item()
    arguments = {"accum_type": half, "velocity_accum_type": half, "loss_scaling": 40000 / largest}
    optimizer = optim.SGD(net.parameters(), lr=0.1, momentum=0.0, **arguments)
    executor = poptorch.trainingModel(net, options, optimizer)
    executor(x)
    formula.step(x, optimizer, net)
    formula.check(net, 2e-3)
    strategy = "meanAccumulationAndReplicationReductionStrategy"
    assert getattr(executor.options.Training, strategy) == poptorch.MeanReductionStrategy.Running
    assert getattr(options.Training, strategy) == poptorch.MeanReductionStrategy.Post
    assert optimizer.state_dict()["ipu_state"]["Accl___a"].dtype == half


def test_automatic_loss_scaling_recovers_from_an_overflow():
    net, options = Net().half(), poptorch.Options()
    options.Training.setAutomaticLossScaling(True)
    optimizer = optim.SGD(net.parameters(), lr=0.01, loss_scaling=60000)
    executor = poptorch.trainingModel(net, options, optimizer)
    losses = [executor(DATA[0].half() * 4).item() for _ in range(20)]
    assert losses[-1] < losses[1] == losses[0]
    assert 0 < optimizer.state_dict()["ipu_state"]["lossScaleUpdateFactor"] < 0.5


@pytest.mark.parametrize("rule", ["lamb", "biased lamb", "adamw"])
def test_eager_steps(rule):
    kind, arguments, first, *_ = RULES[rule]
    net, formula = Net(), Formula()
    optimizer = kind([*grouped(net, **first), {"params": [net.c]}], lr=0.05, **arguments)

    for x in DATA[:4]:
        optimizer.zero_grad()
        assert optimizer.step(lambda x=x: net(x).backward() or "loss") == "loss"
        formula.step(x, optimizer, net)
    formula.check(net)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "LAMB"])
def test_classes(name):
    kind, base = getattr(optim, name), getattr(torch.optim, name, torch.optim.Optimizer)
    assert kind.__bases__ == (optim.Optimizer, base)
    optimizer = kind(Net().parameters(), lr=0.5, loss_scaling=3)
    if name != "LAMB":
        assert base(Net().parameters(), lr=0.5).defaults.items() <= optimizer.defaults.items()
    record = optimizer.variable_attrs
    assert [record.isConstant(key) for key in ("lr", "loss_scaling", "weight_decay")] == [False, False, True]
    record.markAsConstant("lr")
    record.markAsVariable("weight_decay")
    with pytest.raises(AssertionError, match="unknown attribute 'speed'"):
        record.markAsVariable("speed")
    optimizer.note = "kept"
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert (twin.loss_scaling, twin.accum_type, twin.note) == (3, torch.float32, "kept")
        assert twin.variable_attrs.isConstant("lr")
        assert not twin.variable_attrs.isConstant("weight_decay")
        twin.step()
    with pytest.raises(RuntimeError, match="lacks ipu_state and ipu_param"):
        optimizer.load_state_dict(torch.optim.SGD(Net().parameters()).state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state_dict()["ipu_state"] is None
    with pytest.raises(AssertionError, match=r"accum_type must be torch\.float32 or"):
        kind(Net().parameters(), lr=0.5, accum_type=torch.int32)


def test_wrapping_checks_the_optimiser(caplog):
    net = Net()
    with pytest.raises(AssertionError, match="unsupported optimizer type Adagrad"):
        poptorch.trainingModel(net, optimizer=torch.optim.Adagrad(net.parameters()))
    with pytest.raises(ValueError, match="amsgrad"):
        poptorch.trainingModel(net, optimizer=optim.AdamW(net.parameters(), amsgrad=True))
    with pytest.raises(AssertionError, match="centered"):
        poptorch.trainingModel(net, optimizer=optim.RMSprop(grouped(net, centered=True)))

    class Mine(optim.SGD):
        pass

    optimizer = Mine([{"params": net.parameters(), "loss_scaling": 4}], 0.1, velocity_scaling=2)
    executor = poptorch.trainingModel(net, poptorch.Options().relaxOptimizerAttributesChecks(), optimizer)
    optimizer.size = 1
    executor.setOptimizer(optimizer)
    assert said(caplog, "Mine acts as its base class SGD") == said(caplog, "velocity_scaling is ignored") == 1
    assert said(caplog, "own loss_scaling is ignored") == 1 and said(caplog) == 3
