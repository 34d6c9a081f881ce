"""Wrapping, arguments, results and the life cycle."""

import collections
import copy
import dataclasses
import functools
import io
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from tests.poptorch.models import Function, Regressor, logged, regression_data

Pair = collections.namedtuple("Pair", "first second")


class Batch(dict):
    def __init__(self, *, needs_keywords, **items):
        super().__init__(items)


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


class SmallBox(Box):
    pass


class BoxParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.tensor

    def reconstruct(self, original_structure, tensor_iterator):
        return type(original_structure)(next(tensor_iterator))


@dataclasses.dataclass(frozen=True, slots=True)
class Cache:
    layers: list
    size: int


@pytest.fixture
def box_parser():
    poptorch.registerCustomArgParser(Box, BoxParser())
    yield
    poptorch.registerCustomArgParser(Box, None)


def test_wrapping_copies_the_module_and_the_options():
    module, options = Regressor(), poptorch.Options()
    inference, training = poptorch.inferenceModel(module, options), poptorch.trainingModel(module, options)
    assert training.model is module is training._user_model and inference.model is not module
    assert type(inference.model) is Regressor and inference.head is module.head
    assert not isinstance(training, nn.Module) and isinstance(module, Regressor)
    assert inference.options.output_mode == poptorch.OutputMode.All and options.defaultOutputMode()
    assert training.options.output_mode == poptorch.OutputMode.Final
    for frozen in (options, training.options):
        with pytest.raises(AttributeError):
            frozen.deviceIterations(2)
    assert type(training._optimizer) is poptorch.optim.SGD and training._optimizer.defaults["lr"] == 0.01
    module.eval()
    training.note = 1
    assert inference.training and not training.training and not hasattr(module, "note")
    assert repr(training) == repr(Regressor()) and poptorch.inferenceModel(training).head is module.head
    assert poptorch._poplar_executor.PoplarExecutor is type(training)

    with pytest.raises(RuntimeError, match="already wrapped"):
        poptorch.trainingModel(module)
    module.destroy()
    assert type(module) is Regressor and not hasattr(module, "destroy")
    with pytest.raises(ValueError, match="amsgrad"):
        poptorch.trainingModel(module, optimizer=torch.optim.Adam(module.parameters(), amsgrad=True))
    assert type(module) is Regressor

    accumulating = poptorch.Options()
    accumulating.Training.gradientAccumulation(2)
    for arguments in ((module, {}), (module, accumulating), (len,)):
        with pytest.raises(poptorch.Error):
            poptorch.inferenceModel(*arguments)


def test_an_uncompiled_executor_refuses_what_needs_a_program():
    executor = poptorch.inferenceModel(Regressor())
    assert not executor.isCompiled() and not executor.isAttachedToDevice()
    assert executor._executable is None and executor._executable_inputs is None
    assert not executor.copyWeightsToHostIfNeeded()
    needs = "attachToDevice detachFromDevice copyWeightsToHost copyWeightsToDevice copyNamedBuffersToDevice"
    for name in (*needs.split(), "compilationTime", "cycleCount", "profile"):
        with pytest.raises(poptorch.Error):
            getattr(executor, name)()
    with pytest.raises(AssertionError):
        executor.getTensorNames()
    events = ("input", "input_complete", "output", "output_complete")
    assert executor.getPerfCounters() == {event: [[]] for event in events}
    assert executor.getLatency() == (0, 0, 0)
    assert_close(pickle.loads(pickle.dumps(executor)).state_dict(), executor.state_dict())

    x, target = regression_data()
    with pytest.raises(poptorch.Error, match="required argument x"):
        executor(target=target)
    for args, kwargs in (((x, target, x), {}), ((x,), {"x": x}), ((x,), {"other": x})):
        with pytest.raises(AssertionError):
            executor(*args, **kwargs)
    with pytest.raises(poptorch.Error, match="ICustomArgParser"):
        poptorch.registerCustomArgParser(Box, BoxParser)


def test_structures_pass_through_and_later_calls_must_match(box_parser, caplog):
    calls, default = [], torch.ones(2)

    def forward(pair, batch, box, mixed, settings, offset=default, *more, scale=2.0, **named):
        settings.is_used = True
        calls.append((type(pair), type(batch), type(box)))
        total = pair.first + pair.second[0] * batch["a"] - batch["b"] + box.tensor + mixed[0] * mixed[1]
        total = total * scale * settings.gain + offset + named["extra"]
        ordered = collections.OrderedDict(z=total, a=None)
        return Pair(ordered, "text"), [SmallBox(total + 1), 3], Cache([total * 2], 5), total.max(0)

    def arguments(**changes):
        a, b, c, d, e, f, g = torch.randn(7, 2)
        settings = types.SimpleNamespace(gain=3, is_used=True, table=np.array([np.nan]))
        batch = Batch(needs_keywords=1, a=c, b=d)
        usual = {"pair": Pair(a, [b]), "batch": batch, "box": SmallBox(e), "mixed": [f, 2], "extra": g}
        return usual | {"settings": settings} | changes

    executor, first = poptorch.inferenceModel(Function(forward)), arguments()
    first["settings"].is_used = False
    executor.compile(**first)
    executor.compile()
    assert logged(caplog, "already compiled") == 1
    assert_close(executor._executable_inputs.args[0], first["pair"])

    x = torch.randn(2)
    for aspect, changes in {
        r"shape of argument pair\[0\] .*\[2\].*\[3\]": {"pair": Pair(torch.ones(3), [x])},
        "dtype of argument offset .*float32.*float64": {"offset": x.double()},
        "type of argument pair .*Pair.*tuple": {"pair": (x, [x])},
        "type of argument extra .*Tensor.*NoneType": {"extra": None},
        "length of argument mixed was 2 .* 3": {"mixed": [x, 2, 2]},
        r"value of argument mixed\[1\] was 2 .* 4": {"mixed": [x, 4]},
        "type of argument scale .*float.*int": {"scale": 2},
        "keys of argument batch .*'b'.*'c'": {"batch": Batch(needs_keywords=1, a=x, c=x)},
        "keys of argument ..kwargs": {"another": x},
        "shape of argument box": {"box": SmallBox(torch.ones(1))},
    }.items():
        with pytest.raises(poptorch.Error, match=aspect) as raised:
            executor(**arguments(**changes))
        assert __file__ in raised.value.location
    first["settings"].gain = 4
    with pytest.raises(poptorch.Error, match="value of argument settings"):
        executor(**first)

    named = arguments(batch=Batch(needs_keywords=1, b=x, a=x + 1), offset=x * 3)
    pair, listed, cache, largest = executor(**named)
    assert calls == [(Pair, Batch, SmallBox)]
    expected = forward(**named)
    assert type(pair) is Pair and pair.second == "text" and type(pair.first) is collections.OrderedDict
    assert list(pair.first) == ["z", "a"] and pair.first["a"] is None
    assert type(listed[0]) is SmallBox and listed[1] == 3 and cache.size == 5
    assert_close(
        (pair.first["z"], listed[0].tensor, cache.layers, largest.values),
        (expected[0].first["z"], expected[1][0].tensor, expected[2].layers, expected[3].values),
    )
    by_position = executor(named.pop("pair"), named.pop("batch"), **named)[0].first["z"]
    assert_close(by_position, pair.first["z"])
    assert by_position.data_ptr() != pair.first["z"].data_ptr()


def test_a_decorated_forward_gets_its_keywords_and_returns_its_class():
    outputs = pytest.importorskip("transformers.utils.generic")

    @dataclasses.dataclass
    class Output(outputs.ModelOutput):
        loss: torch.Tensor = None
        logits: torch.Tensor = None

    def forward(x, use_cache=None):
        return Output(logits=x * use_cache)

    @functools.wraps(forward)
    def decorated(*args, **kwargs):
        return forward(*args, **{"use_cache": 2} | kwargs)

    result = poptorch.inferenceModel(Function(decorated))(torch.ones(2))
    assert type(result) is Output and list(result) == ["logits"] and result.loss is None
    assert result.logits is result["logits"] is result[0] and result.logits.tolist() == [2, 2]


def test_writes_reach_the_caller_and_results_are_plain_tensors(caplog):
    def forward(x, y):
        x[:, 0] += y
        return x.sum()

    options = poptorch.Options().deviceIterations(3).outputMode(poptorch.OutputMode.Final).logCycleCount(True)
    executor = poptorch.inferenceModel(Function(forward), options)
    x, y = torch.zeros(2, 3).T, torch.tensor([1.0, 2, 3], requires_grad=True)
    executor.compile(x, y)
    with pytest.raises(poptorch.Error, match="until"):
        executor.cycleCount()
    executor(x, y)
    result = executor(x, y)
    assert (
        x.tolist() == [[2, 0], [4, 0], [6, 0]] and f"{result:.1f}" == "6.0" and type(result) is torch.Tensor
    )
    assert logged(caplog, "not contiguous") == logged(caplog, "requires_grad") == 1
    with pytest.raises(poptorch.Error, match="backward"):
        result.backward()
    torch.save(result, file := io.BytesIO())
    assert b"poptorch" not in file.getvalue() and copy.deepcopy(result) == 6

    counters = executor.getPerfCounters()
    assert [[len(times) for times in tensors] for tensors in counters.values()] == [[3, 3], [3, 3], [1], [1]]
    lasts = [tensors[0][-1] for tensors in counters.values()]
    assert lasts == sorted(lasts) and counters["input"][0] == sorted(set(counters["input"][0]))
    parts = executor.getHostIpuLatency(), executor.getComputeLatency(), executor.getIpuHostLatency()
    assert executor.getLatency() == pytest.approx(np.sum(parts, 0))
    assert executor.compilationTime().total_seconds() > 0
    assert executor.cycleCount() == executor.profile().cycles > 0


def test_the_life_cycle_and_a_failed_compilation():
    class Fussy(nn.Module):
        attempts = 0

        def forward(self, x):
            self.attempts += 1
            if len(x) == 1:
                raise KeyError("too short")
            return x + 1

    executor = poptorch.inferenceModel(Fussy())
    with pytest.raises(KeyError, match="too short"):
        executor(torch.ones(1))
    assert not executor.isCompiled() and executor.attempts == 0
    assert (
        executor(torch.ones(2)).tolist() == [2, 2] and executor.isAttachedToDevice() and executor._executable
    )
    with pytest.raises(poptorch.Error, match="already attached"):
        executor.attachToDevice()
    executor.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        executor.detachFromDevice()
    assert executor(torch.zeros(2)).tolist() == [1, 1] and executor.isAttachedToDevice()
    executor.destroy()
    assert not executor.isCompiled() and not executor.isAttachedToDevice()
    assert executor(torch.zeros(3)).tolist() == [1, 1, 1] and executor.attempts == 2


def test_an_offline_target_compiles_but_does_not_run():
    executor = poptorch.inferenceModel(Regressor(), poptorch.Options().useOfflineIpuTarget())
    x, _ = regression_data()
    executor.compile(x)
    assert executor.isCompiled() and not executor.isAttachedToDevice()
    assert executor.profile().cycles > 0 and executor.ir.main_graph.ops
    for action in (executor.attachToDevice, lambda: executor(x)):
        with pytest.raises(AssertionError, match="offline"):
            action()
