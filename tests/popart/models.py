"""A small classifier as a popart model and as a PyTorch oracle, and shorthands for sessions."""

import contextlib
import os

import numpy as np
import pytest

import popart
from tests.importers.onnx.running import normal

BATCH, WIDTH, CLASSES = 3, 6, 4
MANUAL = {"virtualGraphMode": popart.VirtualGraphMode.Manual}
PIPELINED = {**MANUAL, "enablePipelining": True}


def accumulating(factor):
    return {"enableGradientAccumulation": True, "accumulationFactor": factor}


def replicated(count):
    return {"enableReplicatedGraphs": True, "replicatedGraphCount": count}


@contextlib.contextmanager
def refused(match, error=popart.popart_exception):
    """The block raises this error, whose message names the test's line."""
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert error is AttributeError or os.path.dirname(__file__) in str(caught.value).rpartition("\n  at ")[2]


def new_session(model, anchors, batches=1, ipus=1, loss=None, optimizer=None, arguments=(), **options):
    settings = popart.SessionOptions()
    for name, value in options.items():
        setattr(settings, name, value)
    common = {
        "fnModel": model.getModelProto() if isinstance(model, popart.Builder) else model,
        "dataFlow": popart.DataFlow(batches, anchors),
        "deviceInfo": popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus}),
        "userOptions": settings,
        **dict(arguments),
    }
    if loss is None:
        return popart.InferenceSession(**common)
    return popart.TrainingSession(loss=loss, optimizer=optimizer or popart.ConstSGD(0.1), **common)


def ready(*args, **kwargs):
    session = new_session(*args, **kwargs)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def run(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def read(session, like):
    arrays = {name: np.empty_like(array) for name, array in like.items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def assert_close(found, expected, tolerance=2e-5):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_close(found[name], expected[name], tolerance)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


class Classifier:
    """A layer of tanh(x @ w + b) on each of `ipus`, in consecutive stages, and then a softmax and its loss."""

    def __init__(self, ipus=(0, 0), width=WIDTH):
        builder = self.builder = popart.Builder()
        self.width, self.weights, self.hidden = width, {}, []
        x = builder.addInputTensor("FLOAT", [BATCH, width], "x")
        labels = builder.addInputTensor("INT32", [BATCH], "labels")
        for index, ipu in enumerate(ipus):
            size = CLASSES if index == len(ipus) - 1 else width
            layer = {
                f"fc.{index}": normal(width, size, seed=index) / 2,
                f"fc.{index}.b": normal(size, seed=index),
            }
            self.weights.update(layer)
            w, b = (builder.addInitializedInputTensor(array, name) for name, array in layer.items())
            with builder.virtualGraph(ipu), builder.pipelineStage(index):
                x = builder.aiOnnx.tanh([builder.aiOnnx.gemm([x, w, b])])
                self.hidden.append(x)
        with builder.virtualGraph(ipu), builder.pipelineStage(index):
            self.probs = builder.aiOnnx.softmax([x])
            self.loss = builder.aiGraphcore.nllloss([self.probs, labels])

    def data(self, *leading, seed=0):
        labels = np.random.default_rng(seed).integers(0, CLASSES, (*leading, BATCH), np.int32)
        return {"x": normal(*leading, BATCH, self.width, seed=seed), "labels": labels}

    def training(self, optimizer=None, anchors=None, **settings):
        anchors = [self.loss] if anchors is None else anchors
        return ready(self.builder, anchors, loss=self.loss, optimizer=optimizer, **settings)

    def forward(self, x, weights=None):
        arrays = list((weights or self.weights).values())
        for w, b in zip(arrays[::2], arrays[1::2], strict=True):
            x = np.tanh(x @ w + b)
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def parameters(self, weights=None):
        import torch

        return {name: torch.tensor(w, requires_grad=True) for name, w in (weights or self.weights).items()}

    def torch_loss(self, parameters, x, labels):
        import torch

        x, tensors = torch.tensor(x), list(parameters.values())
        for w, b in zip(tensors[::2], tensors[1::2], strict=True):
            x = torch.tanh(x @ w + b)
        return torch.nn.functional.cross_entropy(x, torch.tensor(labels).long())

    def gradients(self, weights, x, labels):
        parameters = self.parameters(weights)
        self.torch_loss(parameters, x, labels).backward()
        return {name: p.grad.numpy() for name, p in parameters.items()}
