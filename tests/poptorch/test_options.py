"""PopTorch's options, strategies, errors, logging and choice of device."""

import copy
import dataclasses
import inspect
import logging
import pickle
import signal
import sys

import pytest
import torch

import popart
import popdist.poptorch
import poptorch
import popxl
from poptorch import AutoStage, CommGroupType, Options, OutputMode, Phase, Stage, hardware
from poptorch._logging import logger, setPopartLogLevel
from poptorch.errors import as_poptorch_errors
from poptorch.options import popart_keys, translation


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("IPU_MODEL", "SMALL_IPU_MODEL", "IPU_MODEL_VERSION", "DEFAULT_OPTIONS", "CACHE_DIR"):
        monkeypatch.delenv(f"POPTORCH_{name}", raising=False)


def configured():
    options = Options().deviceIterations(4).replicationFactor(2).outputMode(OutputMode.EveryN, 2)
    options.setAvailableMemoryProportion({"IPU0": 0.3, "IPU12": 0.1}).anchorTensor("g", "Gradient___w")
    options.setExecutionStrategy(poptorch.ShardedExecution("a", Stage("b").ipu(3)))
    options.Training.gradientAccumulation(3).setConvolutionDithering(True)
    options.Precision.setPartialsType(torch.half).enableStochasticRounding(True)
    options.TensorLocations.numIOTiles(32).setOptimizerLocation(
        poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding()
    )
    return options


def test_values_read_and_assign_as_attributes():
    options = Options()
    assert options.defaultOutputMode() and options.toDict()["output_mode"] is OutputMode.Default
    assert not options.exists("random_seed") and not hasattr(options, "random_seed")
    options.device_iterations = 5
    options.Training.gradient_accumulation = 2
    assert options.randomSeed(7).maxRepeatLogs(None).micro_batches_per_call == 10
    assert options.random_seed == torch.initial_seed() == 7
    assert options.outputMode(OutputMode.Sum, 9).output_return_period == 1
    merged = configured().toDict()
    assert merged["available_memory_proportion"] == {0: 0.3, 12: 0.1}
    assert (
        merged["gradient_accumulation"],
        merged["numIOTiles"],
        merged["location_optimizer"]["onChip"],
    ) == (3, 32, 0)
    assert merged["convolutionOptions"] == {"enableConvDithering": "true", "partialsType": "half"}


@pytest.mark.parametrize(
    ("error", "text", "change"),
    [
        (AssertionError, "of type int", lambda o: o.deviceIterations("2")),
        (AssertionError, "of type int", lambda o: setattr(o, "replication_factor", 2.0)),
        (AssertionError, "Use device_iterations", lambda o: setattr(o, "device_iteration", 2)),
        (AttributeError, "no option 'speed'", lambda o: o.speed),
        (ValueError, "at least 1", lambda o: o.deviceIterations(0)),
        (ValueError, "at least 1", lambda o: o.replicationFactor(-1)),
        (ValueError, "at least 1", lambda o: o.Training.gradientAccumulation(0)),
        (AssertionError, "poptorch.OutputMode", lambda o: o.outputMode(2)),
        (AssertionError, "positive", lambda o: o.outputMode(OutputMode.EveryN)),
        (ValueError, "must divide", lambda o: o.inputReplicaGrouping(2, CommGroupType.Orthogonal)),
        (ValueError, "All", lambda o: o.inputReplicaGrouping(1, CommGroupType.All)),
        (AssertionError, "IPU0", lambda o: o.setAvailableMemoryProportion({0: 0.3})),
        (AssertionError, "strategy", lambda o: o.setExecutionStrategy(AutoStage.SameAsIpu)),
        (AssertionError, "list of strings", lambda o: o.updatableNamedBuffers("b")),
        (ValueError, "torch.half", lambda o: o.Precision.setPartialsType(torch.int32)),
        (AssertionError, "True or False", lambda o: o.Precision.enableStochasticRounding("no")),
        (ValueError, "Mean or Sum", lambda o: o.Training.accumulationAndReplicationReductionType(2)),
        (AssertionError, "even", lambda o: o.TensorLocations.numIOTiles(33)),
        (AssertionError, "TensorLocationSettings", lambda o: o.TensorLocations.setWeightLocation({})),
        (ValueError, "no process 2", lambda o: o.Distributed.configureProcessId(2, 2)),
        (ValueError, "not supported", lambda o: o.Jit.traceModel(True)),
        (ValueError, "no member", lambda o: o.from_json('{"outputMode": "OutputMode.Most"}')),
    ],
)
def test_a_bad_value_changes_nothing(error, text, change):
    options = Options()
    with pytest.raises(error, match=text):
        change(options)
    assert repr(options) == repr(Options())


def test_freezing_copying_and_printing():
    options = configured()
    options._freeze()
    changes = [
        lambda o: o.deviceIterations(8),
        lambda o: o.anchorTensor("w", "w"),
        lambda o: o.setExecutionStrategy(poptorch.PipelinedExecution()),
        lambda o: o.disableModuleNamescope(),
        lambda o: o.Training.setAutomaticLossScaling(True),
        lambda o: o.Precision.setPartialsType(torch.float),
        lambda o: o.Distributed.configureProcessId(1, 2),
        lambda o: o.TensorLocations.numIOTiles(64),
        lambda o: o._Popart.set("autoRecomputation", 1),
    ]
    text = repr(configured())
    for change in changes:
        for frozen in options, pickle.loads(pickle.dumps(options)):
            with pytest.raises(AttributeError, match="frozen"):
                change(frozen)
            assert repr(frozen) == text
        for clone in options.clone(), copy.deepcopy(options), copy.copy(options):
            change(clone)
            assert repr(clone) != text == repr(options)
    assert text.startswith("Options(") and "gradient_accumulation=3" in text and "Stage('b').ipu(3)" in text


def test_files_json_and_the_environment(tmp_path, monkeypatch):
    path = tmp_path / "ipu.conf"
    path.write_text(
        "# note\n\n  Training.gradientAccumulation(4)  # more\noutputMode(poptorch.OutputMode.EveryN, 2)\n"
    )
    wanted = Options().loadFromFile(path)
    assert (wanted.Training.gradient_accumulation, wanted.output_return_period) == (4, 2)
    path.write_text("deviceIterations(3)\n\nreplicationFactor(2\n")
    with pytest.raises(poptorch.ConfigFileError, match=r"ipu\.conf, line 3"):
        wanted.loadFromFile(path)
    settings = '{"Training.gradientAccumulation": 4, "outputMode": ["OutputMode.EveryN", 2]}'
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", settings)
    assert repr(Options()) == repr(wanted)
    monkeypatch.setenv("POPTORCH_CACHE_DIR", "cache")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    options = Options()
    assert options._Popart.options["cachePath"] == "cache"
    assert (options.Distributed.processId, options.Distributed.numProcesses) == (3, 4)
    assert options.Distributed.disable().numProcesses == 1


def test_popart_keys_and_obsolete_setters(caplog):
    assert {field.name for field in dataclasses.fields(popart.SessionOptions)} == popart_keys.SESSION_OPTIONS
    options = Options()
    options._Popart.set("accumulateOuterFragmentSettings.schedule", 3).set("saveInitializersToFile", "w.onnx")
    assert not caplog.text
    options._Popart.set("autoRecompute", 1)
    options.Jit.traceModel(False)
    options.Precision.halfFloatCasting(
        poptorch.HalfFloatCastingBehavior.Default
    ).runningStatisticsAlwaysFloat(True)
    assert "Did you mean 'autoRecomputation'" in caplog.text and caplog.text.count("obsolete") == 3


def test_translation_to_popxl():
    options = configured()
    ir, locations = translation.new_ir(options), translation.locations(options)
    assert (ir.replication_factor, ir.options.partialsTypeMatMuls, ir.options.numIOTiles) == (2, "half", 32)
    assert ir.options.enableStochasticRounding
    assert (
        locations.optimizer_state.off_chip
        and locations.optimizer_state.sharded
        and not locations.weights.off_chip
    )
    assert translation.locations(
        options.setExecutionStrategy(poptorch.SerialPhasedExecution("a"))
    ).weights.off_chip
    for key, value in ("partialsTypeMatMuls", "double"), ("accumulationFactor", 5):
        bad = Options()
        bad._Popart.set(key, value)
        with pytest.raises(poptorch.Error, match=key):
            translation.new_ir(bad)


def placed(strategy, *blocks):
    met = {}
    return [pickle.loads(pickle.dumps(strategy)).place(name, ipu, met) for name, ipu in blocks]


def test_strategies_place_blocks():
    blocks = ("a", 2), ("b", 0), ("c", 2), ("a", None)
    assert placed(poptorch.PipelinedExecution(), *blocks) == [(2, 2), (0, 0), (2, 2), (2, 2)]
    counting = poptorch.ShardedExecution(AutoStage.AutoIncrement)
    assert placed(counting, *blocks, ("d", None)) == [(1, 2), (2, 0), (3, 2), (1, 2), (4, 4)]
    listed = poptorch.PipelinedExecution(["a", "b"], "c", Stage("d"))
    listed.stage("c").ipu(5)
    assert placed(listed, *blocks[:3], ("d", None)) == [(0, 2), (0, 0), (1, 5), (2, 2)]
    phased = poptorch.ParallelPhasedExecution([Stage("a"), Stage("b")], Phase("c", "d"))
    phased.phase(0).ipus(0, 2)
    assert placed(phased, ("b", None), ("d", 1)) == [(1, 2), (2, 1)]
    with pytest.raises(poptorch.Error, match="phase 1 and on IPU 2"):
        placed(phased, ("c", 2))
    for text, mistake in {
        "no ipu_id": lambda: placed(poptorch.PipelinedExecution(), ("a", None)),
        "unknown": lambda: placed(listed, ("e", 0)),
        "twice": lambda: poptorch.ShardedExecution("a", ["b", "a"]),
        "at least one phase": poptorch.SerialPhasedExecution,
        "1 IPUs were given for 2": lambda: phased.phase(0).ipus(0),
        "must be a string": lambda: Stage(0),
    }.items():
        with pytest.raises(AssertionError, match=text):
            mistake()


def test_the_choice_of_device(monkeypatch, caplog):
    monkeypatch.delenv("POPXL_REQUIRE_HW", raising=False)
    assert poptorch.ipuHardwareIsAvailable(16) and poptorch.ipuHardwareVersion() == 2
    assert hardware.device_for(Options().autoRoundNumIPUs(), 3) == "ipu_hw" and not caplog.text
    assert (
        hardware.device_for(Options().useIpuModel(True), 3) == "ipu_model" and "power of two" in caplog.text
    )
    offline = hardware.device_for(Options().useOfflineIpuTarget(21), 2)
    assert (offline.type.name, offline.chip) == ("OfflineIpu", "c600")
    with pytest.raises(poptorch.Error, match="needs 66 IPUs"):
        hardware.device_for(Options().replicationFactor(2), 33)
    monkeypatch.setenv("POPXL_REQUIRE_HW", "1")
    assert not poptorch.ipuHardwareIsAvailable()
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    with pytest.raises(poptorch.Error, match="POPXL_REQUIRE_HW"):
        hardware.device_for(Options().useIpuModel(False), 1)
    monkeypatch.delenv("POPXL_REQUIRE_HW")
    with pytest.raises(AssertionError, match="no IPU hardware"):
        poptorch.ipuHardwareVersion()
    assert hardware.device_for(Options(), 1) == "ipu_model"
    monkeypatch.setenv("POPTORCH_IPU_MODEL_VERSION", "ipu3")
    with pytest.raises(poptorch.Error, match="ipu21"):
        hardware.device_for(Options(), 1)


def test_popdist_options_follow_the_launcher(monkeypatch):
    alone = popdist.poptorch.Options()
    assert (alone.replication_factor, alone.Distributed.processId, alone.Distributed.numProcesses) == (
        1,
        0,
        1,
    )
    for name, value in {"PMI_SIZE": "2", "PMI_RANK": "1", "POPXL_REPLICAS": "8"}.items():
        monkeypatch.setenv(name, value)
    options = pickle.loads(pickle.dumps(popdist.poptorch.Options(ipus_per_replica=4))).clone()
    assert (options.replication_factor, options.Distributed.processId, options.Distributed.numProcesses) == (
        4,
        1,
        2,
    )
    for refused in (
        lambda: options.replicationFactor(2),
        lambda: options.useIpuId(0),
        options.Distributed.disable,
        lambda: options.Distributed.setEnvVarNames("A", "B"),
        lambda: options.Distributed.configureProcessId(0, 1),
    ):
        with pytest.raises(RuntimeError, match="launcher"):
            refused()


def test_errors_of_popxl_arrive_with_the_users_line():
    with pytest.raises(poptorch.Error) as caught, as_poptorch_errors(), popxl.Ir().main_graph:
        popxl.constant([1.0, 2.0]) @ popxl.constant([1.0])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.type, error.location) == ("ShapeError", f"{__file__}:{caught.tb.tb_lineno + 1}")
    assert "matmul" in error.message and str(error).count(error.location) == 1
    with pytest.raises(KeyError), as_poptorch_errors():
        raise KeyError("the user's own")


def test_logging_and_trace_channels(capsys):
    level = logger.level
    for name, number in ("OFF", 6), ("WARN", 3):
        for given in name, number:
            poptorch.setLogLevel(given)
            logger.warning("heard")
            assert ("heard" in capsys.readouterr().err) == (name == "WARN")
    logger.setLevel(level)
    for setter, bad in (poptorch.setLogLevel, 5), (poptorch.setLogLevel, "LOUD"), (setPopartLogLevel, 3):
        with pytest.raises(ValueError, match="log level"):
            setter(bad)
    assert logger is logging.getLogger("poptorch::python")
    channel = poptorch.profiling.Channel("loading")
    with channel.tracepoint("step"):
        assert channel.instrument(logger, "warning") is logger


def test_nothing_of_python_or_torch_is_patched():
    owners = torch, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.nn.RNNBase, torch.nn.functional
    members = [member for owner in (*owners, torch.optim.Optimizer) for member in vars(owner).values()]
    handlers = sys.excepthook, *map(signal.getsignal, signal.valid_signals())
    functions = filter(inspect.isfunction, (*members, *handlers))
    assert [f for f in functions if f.__globals__["__name__"].startswith(("poptorch", "popxl"))] == []
