"""When weights move between a module and its executors."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import _impl
from tests.poptorch.models import EagerTwin, Function, Regressor, logged, regression_data

X, TARGET = regression_data()


def count_copies(executor):
    copies, real = [], executor.copyWeightsToHost
    executor.copyWeightsToHost = lambda: copies.append(real())
    return copies


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"poptorch." not in file.getvalue().replace(b"tests.poptorch.", b"")
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_every_use_copies_once_and_nothing_else_does(caplog):
    module = Regressor()
    module.register_buffer("unused", torch.tensor([0.1], dtype=torch.float64))
    optimizer = poptorch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)
    twin, bias, buffer = EagerTwin(module, lr=0.1, momentum=0.5), module.head.bias, module.unused
    executor = poptorch.trainingModel(module, optimizer=optimizer)
    copies = count_copies(executor)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in (optimizer, twin.optimizer)]
    executor.compile(X, TARGET)
    program = executor.ir

    def train():
        copies.clear()
        for _ in range(2):
            assert_close(executor(X, TARGET), twin.step(X, TARGET))
            for scheduler in schedulers:
                scheduler.step()
            optimizer.zero_grad()
            executor.setOptimizer(optimizer)
            executor.train()
        assert not copies and executor.ir is program and isinstance(bias, nn.Parameter)
        return twin.module.head.bias

    for use in (
        lambda: [*module.parameters()][-1],
        lambda: executor.state_dict()["head.bias"],
        lambda: executor.head.bias,
        lambda: bias.data,
        lambda: torch.cat(tensors=[bias]),
        lambda: torch.tensor(bias.tolist()),
        lambda: nn.Parameter(module.head.bias),
        lambda: nn.Parameter(bias),
        lambda: bias.detach(),
        lambda: copy.deepcopy(bias),
        lambda: copy.copy(module).head.bias,
        lambda: copy.deepcopy(module).head.bias,
        lambda: pickle.loads(pickle.dumps(bias)),
        lambda: saved_and_loaded(module).head.bias,
        lambda: saved_and_loaded(module.head).bias,
        lambda: saved_and_loaded(module.state_dict())["head.bias"],
    ):
        expected, found = train(), use()
        assert len(copies) == 1 and not module.copyWeightsToHostIfNeeded()
        assert type(found) in (torch.Tensor, nn.Parameter)
        assert_close(found, expected)
    for use in (lambda: module(X), lambda: buffer + 1, module.copyWeightsToHostIfNeeded):
        train()
        use()
        assert len(copies) == 1
    train()
    assert repr(bias) == repr(twin.module.head.bias)
    assert module.head.bias is bias and bias.grad is None and buffer.item() == 0.1
    assert type(copy.deepcopy(module)) is type(saved_and_loaded(module)) is Regressor

    train()
    _impl.unwrapModelIfNecessary(module)
    assert type(module) is Regressor and not torch.allclose(bias, twin.module.head.bias) and not copies
    _impl.rewrapModelIfNecessary(module)
    twin.assert_matches(module)
    _impl.rewrapModelIfNecessary(twin.module)
    assert not logged(caplog, "copyWeightsToDevice")

    train()
    executor.detachFromDevice()
    assert len(copies) == 1
    train()
    executor.destroy()
    assert type(module) is Regressor and type(bias) is nn.Parameter and type(module.head._parameters) is dict
    assert_close(executor(X[:2], TARGET[:2]), twin.step(X[:2], TARGET[:2]))  # with the momentum so far
    assert hasattr(module, "destroy")
    twin.step(X[:2], TARGET[:2])
    executor(X[:2], TARGET[:2])
    executor = None
    gc.collect()  # count_copies has put it in a cycle
    assert type(module) is Regressor and type(bias) is nn.Parameter
    twin.assert_matches(module)


def test_executors_take_each_others_training_in_any_order(caplog):
    module = Regressor()
    twin, older = EagerTwin(module), poptorch.inferenceModel(module)
    older(X)
    training, part = poptorch.trainingModel(module), poptorch.inferenceModel(module.body)
    sharing = poptorch.trainingModel(copy.copy(module))
    for trainers in ([training], [training, sharing], [sharing, training, training]):
        for trainer in trainers:
            assert_close(trainer(X, TARGET), twin.step(X, TARGET))
        assert_close(part(X), twin.module.body(X))
        assert_close(older(X), twin.module(X))
    for finish in (
        older.copyWeightsToHost,
        sharing.copyWeightsToHost,
        older.detachFromDevice,
        training.destroy,
    ):
        training(X, TARGET)
        twin.step(X, TARGET)
        finish()
        assert_close(older(X), twin.module(X))
    sharing(X, TARGET)
    twin.step(X, TARGET)
    del sharing, trainer, trainers, finish
    assert_close(older(X), twin.module(X))
    twin.assert_matches(module)
    assert not logged(caplog, "copyWeightsToDevice")


def test_host_edits_wait_for_an_upload(caplog):
    module = Regressor()
    initial, twin = copy.deepcopy(module.state_dict()), EagerTwin(module)
    training, inference = poptorch.trainingModel(module), poptorch.inferenceModel(module)
    first = training(X, TARGET)[0]
    training.copyWeightsToDevice()  # that step was never read
    assert_close(inference(X), first)

    module.head.bias = nn.Parameter(module.head.bias + 1)
    for _ in range(2):
        assert_close(inference(X), first)
    assert logged(caplog, "head.bias changed on the host") == 1
    inference.copyWeightsToDevice()
    assert_close(inference(X), first + 1)

    module.load_state_dict({name: t * 2 for name, t in initial.items()})
    assert_close(training(X, TARGET)[0], first)
    assert logged(caplog, "changed on the host") == 2
    assert not training.load_state_dict(initial).missing_keys
    assert_close(training(X, TARGET), twin.step(X, TARGET))
    twin.assert_matches(module)  # in the parameter that it has now
    assert_close(inference(X), twin.module(X))

    module.head.bias.data.zero_()
    inference.copyWeightsToHost()
    twin.assert_matches(module)


def test_buffers_in_inference():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))
            self.register_buffer("step", torch.ones(1))

        def forward(self):
            self.count += self.step
            return self.count.clone()

    module = Counter()
    executor = poptorch.inferenceModel(module, poptorch.Options().updatableNamedBuffers(["step"]))
    assert [executor().item(), executor().item(), module.count.item()] == [1, 2, 0]
    module.step.fill_(10)
    executor.copyNamedBuffersToDevice()
    assert executor().item() == 12
    executor.copyWeightsToHost()
    assert module.count.item() == 12


def test_replica_grouping_is_a_method_of_the_real_parameter():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.ParameterDict({"w": torch.tensor([[1.0], [2.0]]), "scalar": torch.tensor(1.0)})

        def forward(self, x):
            return poptorch.identity_loss(x * self.inner.w, "sum")

    module = Scale()
    executor = poptorch.trainingModel(module, poptorch.Options().replicationFactor(4))
    grouping = poptorch.CommGroupType.Consecutive, 2, poptorch.VariableRetrievalMode.AllReplicas
    assert executor.inner.w is module.inner.w and repr(executor.inner.w) == repr(Scale().inner.w)
    assert type(copy.deepcopy(module).inner.w) is type(saved_and_loaded(module.inner).w) is nn.Parameter
    with pytest.raises(poptorch.Error, match="scalar"):
        executor.inner.scalar.replicaGrouping(*grouping)
    executor.inner.w.replicaGrouping(*grouping)
    assert executor(torch.tensor([1.0, 3, 5, 7])).tolist() == [1, 3, 10, 14]
    assert_close(module.inner.w, torch.tensor([[0.99], [0.99], [1.97], [1.97]]))
    with pytest.raises(poptorch.Error, match="updatableNamedBuffers"):
        executor.copyNamedBuffersToDevice()


def test_a_failed_or_interrupted_call_loses_nothing(monkeypatch, caplog):
    class Classifier(Regressor):
        def forward(self, x, labels):
            return (nn.functional.cross_entropy(super().forward(x), labels),)

    module, options, labels = Classifier(), poptorch.Options().deviceIterations(2), torch.tensor([0, 1, 1, 0])
    options.Training.gradientAccumulation(2)
    twin, executor = EagerTwin(module), poptorch.trainingModel(module, options)

    def twin_call():
        twin.step(X[:2], labels[:2])
        twin.step(X[2:], labels[2:])

    executor(X, labels)
    twin_call()
    with pytest.raises(poptorch.Error):
        executor(X, torch.tensor([0, 1, 1, 7]))  # its first update is undone too
    executor(X, labels)
    twin_call()
    twin.assert_matches(module)

    program = executor._executable.program
    run = program.run

    def interrupted(tensors):
        run(tensors)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program, "run", interrupted)
        executor(X, labels)
    twin_call()
    twin.assert_matches(module)

    executor(X, labels)
    twin_call()
    with monkeypatch.context() as patch, pytest.raises(poptorch.Error):
        patch.setattr(program.session._state.executable, "recover", lambda: None)  # as after a second Ctrl-C
        executor(X, torch.tensor([7, 1, 1, 0]))
    assert logged(caplog, "stay as that call left them") == 1
    executor(X, labels)
    twin_call()
    twin.assert_matches(module)


def test_captured_reloaded_and_overlapping_weights(caplog):
    module = Regressor()
    first, bias = copy.deepcopy(module), module.head.bias
    trainer, validator = poptorch.trainingModel(module), poptorch.inferenceModel(module)
    trainer(X, TARGET)
    assert_close(poptorch.inferenceModel(Function(lambda x: x + bias))(TARGET), TARGET + module.head.bias)
    assert_close(validator(X), module(X))
    trainer.load_state_dict(first.state_dict())
    assert_close(validator(X), first(X))
    assert not logged(caplog, "changed on the host") and not logged(caplog, "share their memory")

    first.head.bias.data = first.body[0].bias.data[:2]
    poptorch.trainingModel(first).compile(X, TARGET)
    assert logged(caplog, "body.0.bias and head.bias share their memory") == 1
