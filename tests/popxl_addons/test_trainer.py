"""Steps that the trainer builds, against eager PyTorch."""

import copy
import io
import warnings
from functools import partial

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import CoreError, GradientError
from popxl_addons import optimizers
from popxl_addons.trainer import MicroBatch, Output, Step, StepPlan, StepSession
from tests.building import refused

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

SGD = partial(optimizers.SGD, lr=0.1, momentum=0.9)
TRAINING = {"loss": "loss", "optimizer": SGD}


def assert_close(found, expected, tolerance=2e-5):
    expected = expected.detach().float().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(np.asarray(found, np.float32), expected, rtol=tolerance, atol=tolerance)


def eager(module, optimizer, *inputs, clip=None):
    """Train on inputs of shape (iterations, micro-batches, ...), and return the losses."""
    losses = []
    for batch in zip(*inputs, strict=True):
        optimizer.zero_grad()
        for micro_batch in zip(*batch, strict=True):
            losses.append(module(*micro_batch)["loss"])
            (losses[-1] / len(batch[0])).backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
    return torch.stack(losses)


def assert_same_weights(found, module, tolerance=2e-5):
    expected = dict(module.named_parameters()) | dict(module.named_buffers())
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(found[name], value, tolerance)


class Tied(nn.Module):
    """Its head shares the embedding's weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()) for _ in "ab")
        )
        self.head.weight = self.embedding.weight
        self.blocks[0][0].bias.requires_grad_(False)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        logits = self.head(self.blocks(x) + x)
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def tokens(*leading):
    return torch.randint(7, (2, *leading, 3), generator=torch.Generator().manual_seed(1))


def imported(module=None, **ipus):
    return popxl.from_torch(module or Tied(), tuple(tokens()), **ipus)


THREE_IPUS = {"blocks.1": 1, "head": 2}


@pytest.mark.parametrize(
    ("ipus", "settings"),
    [
        (None, {}),
        (THREE_IPUS, {"replicas": 2, "recompute": "norms"}),
        (THREE_IPUS, {"accumulation": 2, "recompute": "segments", "reduction": "running_mean"}),
        (THREE_IPUS, {"accumulation": 6, "replicas": 2, "pipelined": True, "recompute": "stage"}),
        ({"blocks.1": 1, "head": 0}, {"accumulation": 3, "replicas": 2, "pipelined": True}),
        (THREE_IPUS, {"accumulation": 2, "pipelined": True, "stages": [1, 0, 1], "recompute": "stage"}),
        (THREE_IPUS, {"pipelined": True}),
    ],
)
def test_training_ends_with_the_weights_of_pytorch(ipus, settings):
    module, count = Tied(), settings.get("accumulation", 1) * settings.get("replicas", 1)
    model, data = imported(module, ipus=ipus), tokens(2, count)
    adam = partial(
        optimizers.AdamW, lr=0.01, eps=1e-3, loss_scaling=8, hooks=[optimizers.clip_global_norm(0.5)]
    )
    step = Step(model, StepPlan(loss="loss", optimizer=adam, device_iterations=2, **settings))
    reference = copy.deepcopy(module)
    optimizer = torch.optim.AdamW(reference.parameters(), 0.01, eps=1e-3)
    with StepSession(step, "ipu_model") as session:
        for _ in range(2):
            assert_close(session(*data)["loss"].ravel(), eager(reference, optimizer, *data, clip=0.5))
            step.optimizer.set(session, lr=0.02)
            optimizer.param_groups[0]["lr"] = 0.02
        assert_same_weights(session.weights(), reference)
        model.copy_weights_to_module(session)
    assert_close(module.head.weight.detach(), reference.head.weight)
    assert "blocks.0.0.bias" not in step.trained
    used = set(settings.get("stages", [0, *(ipus or {}).values()]))
    assert {op.ipu for graph in popxl.editing.callees_first(step.ir.main_graph) for op in graph.ops} == used


def test_bfloat16_trains():
    module, data = Tied().bfloat16(), tokens(1, 4)
    plan = StepPlan(**TRAINING, accumulation=2, replicas=2, pipelined=True, outputs={"loss": "sum"})
    with StepSession(Step(imported(module, ipus=THREE_IPUS), plan)) as session:
        session(*data)
    found, before = session.weights(), module.head.bias.detach().clone()
    eager(module, torch.optim.SGD(module.parameters(), 0.1), *data)
    assert found["head.bias"].dtype.name == "bfloat16"
    assert (module.head.bias - before).abs().max() > 0.01
    assert_close(found["head.bias"], module.head.bias, 4e-3)
    assert_same_weights(found, module, 2e-2)


@pytest.mark.parametrize("pipelined", [False, True])
def test_inference_and_the_modes_of_outputs(pipelined):
    module, data = Tied().eval(), tokens(4, 2)
    outputs = {"logits": Output(every=2), "loss": "sum", "labels": "final"}
    plan = StepPlan(device_iterations=4, replicas=2, pipelined=pipelined, outputs=outputs)
    with StepSession(Step(imported(module, ipus=THREE_IPUS), plan)) as session:
        found = session(data[0].ravel(), labels=data[1])
    expected = [[module(*data[:, i, r]) for r in range(2)] for i in range(4)]
    assert_close(
        found["logits"], torch.stack([torch.stack([e["logits"] for e in row]) for row in expected[1::2]])
    )
    assert_close(found["loss"], torch.tensor([[e["loss"].item() for e in row] for row in expected]).sum(0))
    assert_close(found["labels"], data[1, -1])


def test_gradients_and_optimiser_state_as_outputs():
    module, data = Tied(), tokens(2, 1)
    outputs = {"g": Output(gradient_of="head.bias"), "v": Output("final", state_of=("head.bias", "velocity"))}
    with StepSession(
        Step(imported(module), StepPlan(**TRAINING, device_iterations=2, outputs=outputs))
    ) as session:
        found = session(*data)
    eager(module, torch.optim.SGD(module.parameters(), 0.1, 0.9), *data)
    assert_close(found["g"][1], module.head.bias.grad)
    assert_close(found["v"], found["g"][0])


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in "ab")

    def forward(self, x):
        return {"loss": (self.second(self.first(x)) - x).square().mean()}


@pytest.mark.parametrize("recompute", [None, "stage"])
def test_running_statistics_see_each_micro_batch_once(recompute):
    module, x = Normed(), torch.randn(2, 4, 5, 3)
    plan = StepPlan(**TRAINING, device_iterations=2, accumulation=4, pipelined=True, recompute=recompute)
    with StepSession(Step(popxl.from_torch(module, x[0, 0], ipus={"second": 1}), plan)) as session:
        session(x)
    eager(module, torch.optim.SGD(module.parameters(), 0.1, 0.9), x)
    assert_same_weights(session.weights(), module)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.first, self.second = nn.Parameter(torch.ones(64)), nn.Dropout(0.5), nn.Dropout(0.5)

    def forward(self, x):
        y = self.second(self.first(self.w * x))
        return {"loss": y.sum(), "y": y}


def test_dropout_differs_by_micro_batch_and_is_repeated_by_recomputation():
    def masks(**settings):
        model = popxl.from_torch(Dropping(), torch.ones(64), ipus={"second": 1})
        outputs = {"y": "all", "g": Output(gradient_of="w")}
        still = partial(optimizers.SGD, lr=0)
        plan = StepPlan(loss="loss", optimizer=still, accumulation=4, replicas=2, outputs=outputs, **settings)
        with StepSession(Step(model, plan)) as session:
            runs = [session(torch.ones(8, 64)) for _ in range(2)]
        for found in runs:
            np.testing.assert_array_equal(found["g"], found["y"])
        return np.reshape([found["y"] for found in runs], (16, 64))

    plain = masks()
    assert len(np.unique(plain, axis=0)) == 16
    np.testing.assert_array_equal(masks(pipelined=True, recompute="stage"), plain)
    assert (masks(seed=1) != plain).any()


def test_an_onnx_model_gains_a_loss_and_is_sharded():
    pytest.importorskip("onnx")
    torch.manual_seed(0)
    module, file = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), io.BytesIO()
    x, y = torch.randn(2, 1, 8, 5, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, x[0, 0], file, input_names=["x"], output_names=["out"], dynamo=False)
    model = popxl.from_onnx(file.getvalue())
    popxl.transforms.auto_shard(model.graph, 2)
    batch = MicroBatch.from_model(model)
    spec = popxl.TensorSpec((5, 32), popxl.float32)
    batch.add_loss(lambda results, y: ops.sumsquare(results["out"] - y) / 160, y=spec)
    plan = StepPlan(**TRAINING, accumulation=4, replicas=2, pipelined=True, reduction="sum")
    with StepSession(Step(batch, plan)) as session:
        session(x=x, y=y)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    (8 * functional.mse_loss(module(x), y)).backward()
    optimizer.step()
    assert_same_weights(session.weights(), module)


class Network(addons.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = addons.layers.Linear(3), addons.layers.BatchNorm()
        self.second = addons.layers.Linear(3)

    def build(self, x):
        hidden = self.norm(self.first(x))
        with popxl.ipu(1):
            (y,) = self.call_module(self.second, "last")(ops.tanh(hidden.copy_to_ipu(1)))
            return ops.sumsquare(y)


def test_a_module_with_batch_norm_trains_in_a_pipeline():
    x = torch.randn(4, 5, 3)
    with popxl.Ir().main_graph:
        factories, graph = Network().create_graph(popxl.TensorSpec((5, 3), popxl.float32))
        batch = MicroBatch.from_graph(graph, factories.init())
    step = Step(batch, StepPlan(**TRAINING, accumulation=4, pipelined=True, recompute="stage"))
    with StepSession(step) as session:
        w = {
            name: torch.tensor(value, requires_grad=name in step.trained)
            for name, value in session.weights().items()
        }
        session(x)
    for each in x:
        statistics = (w[f"norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        hidden = functional.batch_norm(each @ w["first.weight"] + w["first.bias"], *statistics, True)
        ((hidden.tanh() @ w["last.weight"] + w["last.bias"]).square().sum() / 4).backward()
    assert len(step.trained) == 6
    for name, found in session.weights().items():
        assert_close(found, w[name] - 0.1 * w[name].grad if name in step.trained else w[name])


class Clipped(addons.Module):
    def build(self, x):
        self.aux["x"] = x
        self.aux["w"] = w = self.add_variable_input("w", lambda: 3.0)
        return x * w

    def build_grad(self, dy):
        self.var_grad["w"] = ops.clip(dy * self.aux["x"], -1, 1)
        return dy * self.aux["w"]


class Outer(addons.Module):
    def build(self, x):
        return self.call_module(Clipped(), "inner")(x)


@pytest.mark.parametrize("module", [Clipped, Outer])
def test_a_hand_written_gradient_is_kept(module):
    with popxl.Ir().main_graph:
        factories, graph = module().create_graph(popxl.TensorSpec((), popxl.float32))
        variables = factories.init()
    with refused(CoreError, "cannot leave IPU 0"):
        Step(MicroBatch.from_graph(graph, variables), StepPlan(**TRAINING, stages=[1]))
    with StepSession(Step(MicroBatch.from_graph(graph, variables), StepPlan(**TRAINING))) as session:
        session(np.float32(5))
    assert_close(list(session.weights().values()), [2.9])


def chain(layers=1, size=2, ipus=2):
    """A plain graph, whose loss is the sum of `tanh(tanh(...(x * w)))`."""

    def forward(x, w):
        x = x * w
        for ipu in range(ipus):
            with popxl.ipu(ipu):
                x = x.copy_to_ipu(ipu) if ipu else x
                for _ in range(layers):
                    x = ops.tanh(x)
        with popxl.ipu(ipus - 1):
            return ops.sum(x), x

    with popxl.Ir().main_graph as main:
        w = popxl.variable(np.ones(2, np.float32))
        graph = main.ir.create_graph(forward, popxl.TensorSpec((size, 2), popxl.float32), w)
    return MicroBatch.from_graph(graph, {"w": w}, ["loss", "y"])


def test_a_pipeline_is_faster_and_recomputation_is_smaller():
    def profile(**settings):
        return popxl.estimate(
            Step(chain(12, 2**19), StepPlan(**TRAINING, accumulation=12, outputs=[], **settings)).ir
        )

    pipelined = profile(pipelined=True)
    assert pipelined.cycles < 0.9 * profile().cycles
    assert profile(pipelined=True, recompute="stage").ipus[0].peak_bytes < 0.7 * pipelined.ipus[0].peak_bytes


@pytest.mark.parametrize(
    ("error", "message", "settings"),
    [
        (ValueError, "accumulation must be at least 1, not 0", {**TRAINING, "accumulation": 0}),
        (TypeError, "device_iterations", {"device_iterations": 1.5}),
        (ValueError, "replicas must be at least 1", {"replicas": 0}),
        (ValueError, "for training only", {"accumulation": 2}),
        (ValueError, "both a loss and an optimizer", {"loss": "loss"}),
        (TypeError, "must be a function", {"loss": "loss", "optimizer": "sgd"}),
        (ValueError, "recompute must be one of None, 'stage'", {"recompute": True}),
        (ValueError, "reduction must be one of", {"reduction": "add"}),
        (TypeError, "IPU of each stage", {"stages": 2}),
        (TypeError, r"use \['y'\]", {"outputs": "y"}),
        (ValueError, "mode must be one of", {"outputs": {"y": "last"}}),
        (
            ValueError,
            "must divide device_iterations",
            {"device_iterations": 3, "outputs": {"y": Output(every=2)}},
        ),
        (ValueError, "only in training", {"outputs": {"g": Output(gradient_of="w")}}),
        (CoreError, "at least one output", {"outputs": []}),
        (CoreError, "'z' is not a result.*loss, y", {"outputs": ["z"]}),
        (CoreError, "floating-point scalar", {**TRAINING, "loss": "y"}),
        (CoreError, "plan has 3 stages, but the model has 2", {"stages": [0, 1, 2]}),
        (
            CoreError,
            "state of this optimiser",
            {**TRAINING, "outputs": {"m": Output(state_of=("w", "step"))}},
        ),
        (TypeError, "must return an addons Optimizer", {"loss": "loss", "optimizer": dict}),
    ],
)
def test_bad_plans_are_refused_at_the_users_line(error, message, settings):
    batch = chain()
    with refused(error, message):
        Step(batch, StepPlan(**settings))


class Ignoring(nn.Module):
    def forward(self, x, unused, y):
        return x - y


def test_an_unused_input_keeps_its_position():
    x, unused, y = torch.arange(6.0).reshape(3, 2) ** 2
    with StepSession(Step(popxl.from_torch(Ignoring(), (x, unused, y)), StepPlan())) as session:
        for found in session(x, unused, y), session(x, y=y), session(y=y, unused=unused, x=x):
            assert_close(found["output"], x - y)
        with refused(TypeError, r"inputs are \['x', 'unused', 'y'\]"):
            session(x, unused)


def test_a_checkpoint_resumes_exactly_and_evaluation_takes_the_weights(tmp_path):
    def session_for(**settings):
        model = popxl.from_torch(Dropping(), torch.ones(64), ipus={"second": 1})
        return StepSession(Step(model, StepPlan(**settings)))

    settings, x = {**TRAINING, "accumulation": 2, "replicas": 2, "pipelined": True}, torch.ones(4, 64)
    with session_for(**settings) as first, session_for(**settings) as resumed, session_for() as evaluation:
        first(x)
        first.step.optimizer.set(first, lr=0.01)
        first.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path, report_missing="error")
        np.testing.assert_equal(resumed(x), first(x))
        evaluation.load_from_session(resumed)
        np.testing.assert_equal(evaluation.weights(), first.weights())


def test_a_refused_plan_leaves_the_replicas_as_they_were():
    model = popxl.from_torch(Dropping(), torch.ones(64))
    with refused(CoreError, "state of this optimiser"):
        Step(model, StepPlan(**TRAINING, replicas=2, outputs={"m": Output(state_of=("w", "step"))}))
    with StepSession(Step(model, StepPlan(**TRAINING))) as session:
        assert session(torch.ones(64))["loss"].shape == ()


def test_misuse_is_refused():
    with refused(TypeError, "a weight's name and a slot"):
        Output(state_of="w")
    batch = chain(ipus=1)
    with refused(CoreError, "needs several stages"):
        Step(batch, StepPlan(pipelined=True))
    with refused(TypeError, "MicroBatch.from_graph"):
        Step(batch.graph, StepPlan())
    with refused(ValueError, "no input 'v', only seed, x, w"):
        MicroBatch.from_graph(batch.graph, {"v": batch.variables["w"]})
    with refused(TypeError, "x needs a variable of"):
        MicroBatch.from_graph(batch.graph, {"x": batch.variables["w"]})
    with StepSession(Step(batch, StepPlan(device_iterations=3))) as session:
        with refused(ValueError, r"\(6, 2\) or \(3, 2, 2\), not \(2, 6\)"):
            session(np.ones((2, 6), np.float32))
        with refused(TypeError, r"inputs are \['x'\]"):
            session(y=1)
    with refused(CoreError, "holds a program already"):
        Step(batch, StepPlan())
    model = imported()
    with refused(GradientError, "no gradient of the loss reaches 'labels'"):
        Step(model, StepPlan(**TRAINING, outputs={"g": Output(gradient_of="labels")}))
    assert Step(model, StepPlan(**TRAINING)).trained
