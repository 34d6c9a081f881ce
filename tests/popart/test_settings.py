"""Options, enums, devices and the other objects that configure a session."""

import copy
import pickle
import re

import numpy as np
import onnx
import pytest

import popart
import popxl
from popart import CommGroup, CommGroupType, TensorLocation, TileSet, VariableRetrievalMode, VariableSettings
from popart.variable_settings import stored_settings
from tests.popart.models import Classifier, assert_close, new_session, ready, refused, run

OFF_CHIP, SHARDED = popart.TensorStorage.OffChip, popart.ReplicatedTensorSharding.On
FALSE = """
    opxAliasChecking opxModifyChecking groupHostSync instrumentWithHardwareCycleCounter dotOpNames
    disableOptimizerStateTensorStreams enableLoadAndOffloadRNGState ensureFp32LossScaleTensor
    scheduleNonWeightUpdateGradientConsumersEarly stashAllTensorsInferencePipeline useLoopCandidateCreator
    createImplicitPipeliningFwdOnlyProgram enableEfficientOverlapIOTopoCons exportPoplarComputationGraph
    exportPoplarVertexGraph useHostCopyOps enableExplicitMainLoops explicitRecomputation
"""
TRUE = """
    compileEngine strictOpVersions enableVariablesCaching enableMergeExchange separateCallOpPdfs
    enableConstantFoldingOfMultipleConsumers
"""
FLAGS = dict.fromkeys(FALSE.split(), False) | dict.fromkeys(TRUE.split(), True)


def test_the_defaults():
    options = popart.SessionOptions()
    expected = FLAGS | {
        "bufferingDepthMap": {},
        "tensorLocationSettingsOverride": {},
        "virtualGraphSplitRatios": [],
        "customCodelets": [],
        "updatableNamedBuffers": [],
        "subgraphCopyingStrategy": popart.SubgraphCopyingStrategy.OnEnterAndExit,
        "mergeVarUpdate": popart.MergeVarUpdateType.Off,
        "mergeVarUpdateMemThreshold": 1000000,
        "outlineSequenceBreakCost": 10000.0,
        "kahnTieBreaker": "greedy",
        "transitiveClosureOptimizationThreshold": 100000,
        "hardwareInstrumentations": {popart.Instrumentation.Outer},
        "accumulatorTensorLocationSettings": popart.TensorLocationSettings(TensorLocation(), 2, 8192),
        "accumulateOuterFragmentSettings": popart.AccumulateOuterFragmentSettings(
            popart.AccumulateOuterFragmentSchedule.Serial, []
        ),
        "replicatedCollectivesSettings": popart.ReplicatedCollectivesSettings(False, False, False, False),
        "experimentalSettings": popart.ExperimentalSettings(createHostTransferableTensorWithOffset=False),
        "automaticLossScalingSettings": popart.AutomaticLossScalingSettings(
            False, None, 0.125, 1e-7, 1, popart.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
        ),
    }
    assert {name: getattr(options, name) for name in expected} == expected
    phases, batches = options.executionPhaseSettings, options.batchSerializationSettings
    assert (phases.phases, phases.stages, phases.weightIOSchedule.name) == (0, 2, "Preload")
    assert (phases.optimizerStateIOSchedule.name, phases.schedule.name) == ("OnDemand", "Interleaving")
    assert (batches.factor, batches.method.name, batches.batchSchedule.name) == (
        0,
        "UnrollDynamic",
        "Isomorphic",
    )
    assert batches.transformContext is popart.BatchSerializationTransformContext.Forward
    options.enableExplicitIR(True)
    assert options.useHostCopyOps is options.enableExplicitMainLoops is options.explicitRecomputation is True


def test_nested_settings_are_mutable_checked_and_not_shared():
    options, shared = popart.SessionOptions(), popart.TensorLocationSettings(OFF_CHIP, 0)
    options.weightTensorLocationSettings = options.activationTensorLocationSettings = shared
    options.weightTensorLocationSettings.location.replicatedTensorSharding = SHARDED
    options.accumulateOuterFragmentSettings.excludedVirtualGraphs.append(0)
    assert options.weightTensorLocationSettings.location == TensorLocation(OFF_CHIP, SHARDED)
    assert options.activationTensorLocationSettings.location == TensorLocation(OFF_CHIP)
    assert popart.SessionOptions().accumulateOuterFragmentSettings.excludedVirtualGraphs == []
    assert pickle.loads(pickle.dumps(options)) == copy.deepcopy(options) == options
    with refused("no attribute 'factors'. Use factor", AttributeError):
        options.batchSerializationSettings.factors = 2
    with refused("schedule must be a popart.ExecutionPhaseSchedule", TypeError):
        options.executionPhaseSettings.schedule = 1
    with refused("must be a popart.TensorLocationSettings", TypeError):
        options.weightTensorLocationSettings = TensorLocation()
    with refused("enabled must be True or False", TypeError):
        options.automaticLossScalingSettings.enabled = "false"


def test_the_forms_of_a_location():
    pairs = CommGroup(CommGroupType.Consecutive, 2)
    named = TensorLocation(storage=OFF_CHIP, replicatedTensorSharding=SHARDED, shardingDomain=pairs)
    assert TensorLocation(OFF_CHIP, SHARDED, pairs) == named != TensorLocation(OFF_CHIP, SHARDED)
    named.loadTileSet = TileSet.IO
    assert TensorLocation(OFF_CHIP, TileSet.IO, TileSet.Compute, SHARDED, pairs) == named
    assert TensorLocation.deserialize(named.serialize()) == named
    with pytest.raises(TypeError, match="at most once"):
        TensorLocation(OFF_CHIP, storage=OFF_CHIP)


def test_enums_count_from_zero():
    for name, members in {
        "RecomputationType": "NoRecompute Standard NormOnly Pipeline RecomputeAll",
        "SyntheticDataMode": "Off Zeros RandomNormal RandomUniform",
        "VirtualGraphMode": "Off Manual Auto ExecutionPhases",
        "AccumulateOuterFragmentSchedule": "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
        "SubgraphCopyingStrategy": "OnEnterAndExit JustInTime",
        "BatchSerializationBatchSchedule": "Scheduler Isomorphic OverlapOnIo OverlapOnCompute",
        "RecomputeType": "Undefined Checkpoint Recompute Recomputed",
        "SGDAccumulatorAndMomentum": "Combined Separate",
    }.items():
        assert {int(member): member.name for member in getattr(popart, name)} == dict(
            enumerate(members.split())
        )


def test_tuning_settings_change_no_result():
    model, options = Classifier(), {name: not value for name, value in FLAGS.items()}
    options["batchSerializationSettings"] = popart.BatchSerializationSettings(3)
    patterns = popart.Patterns()
    for name in ("OpToIdentity", "NegativeOneScale", "UpsampleToResize", "DecomposeBinaryConstScalar"):
        assert patterns.isPatternEnabled(name)
        patterns.enablePattern(name, False)
    patterns.SoftMaxGradDirect = False
    assert (patterns.isPatternEnabled("SoftmaxGradDirect"), patterns.NlllWithSoftMaxGradDirect) == (
        False,
        True,
    )
    session = ready(model.builder, [model.probs], arguments={"patterns": patterns}, **options)
    assert_close(run(session, model.data())[model.probs], model.forward(model.data()["x"]))


def test_split_ratios_move_the_cut():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [8, 8])
    for _ in range(8):
        x = builder.aiOnnx.matmul([x, x])
    auto = {"ipus": 2, "virtualGraphMode": popart.VirtualGraphMode.Auto}
    first, second = new_session(builder, [x], virtualGraphSplitRatios=[0.25, 0.75], **auto).profile().ipus
    assert 3 * first.flops == second.flops
    with refused("for each of 2 IPUs"):
        new_session(builder, [x], virtualGraphSplitRatios=[1.0], **auto)


def test_an_anchor_takes_a_tile_set_and_a_strategy():
    overlap = popart.ExchangeStrategy.OverlapInnerLoop
    for art in (
        popart.AnchorReturnType("All", TileSet.IO, overlap),
        popart.AnchorReturnType("All", TileSet.IO, exchangeStrategy=overlap),
        popart.AnchorReturnType("EveryN", 2, TileSet.IO, overlap),
        popart.AnchorReturnType("Sum", tileSet=TileSet.IO, exchangeStrategy=overlap),
        popart.InputSettings(TileSet.IO, overlap),
    ):
        assert (art.tileSet(), art.exchangeStrategy()) == (TileSet.IO, overlap)
    assert popart.AnchorReturnType("Final").tileSet() is TileSet.Compute
    with refused("takes a TileSet", TypeError):
        popart.AnchorReturnType("All", tileSet="IO")


def test_versions():
    assert (popart.defaultAiOnnxOpset, popart.defaultAiGraphcoreOpset) == (10, 1)
    assert popart.versionString().startswith("{}.{}.{} ".format(*popart.versionNumber()))
    assert re.fullmatch("[0-9a-f]{10}", popart.packageHash())


@pytest.mark.filterwarnings("ignore:no Poplar SDK")
def test_a_listed_device_can_be_acquired(monkeypatch):
    manager, on_demand = popart.DeviceManager(), popart.DeviceConnectionType.OnDemand
    (listed,) = manager.enumerateDevices(numIpus=4)
    assert (listed.numIpus, listed.tilesPerIPU, listed.isAttached) == (4, 1472, False)
    device = manager.tryAcquireDeviceById(listed.id, connectionType=on_demand)
    assert (device.id, device.numIpus, device.connectionType, device.isAttached) == (
        listed.id,
        4,
        on_demand,
        False,
    )
    assert (device.tryAttachUntilTimeout(), device.isAttached, device.ipuVersion) == (True, True, "ipu2")
    assert manager.enumerateDevices(deviceType=popart.DeviceType.Cpu) == []
    simulated = manager.createSimDevice({"numIPUs": 2, "tilesPerIPU": 8, "ipuVersion": "ipu21"})
    assert (simulated.type.name, simulated.tilesPerIPU, simulated.ipuVersion) == ("IpuModel", 8, "ipu21")
    assert simulated.version.startswith("popxl")
    monkeypatch.setenv("POPXL_REQUIRE_HW", "1")
    assert manager.enumerateDevices() == []


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        ((), [[0, 1, 2, 3, 4, 5]]),
        ((CommGroup(CommGroupType.Consecutive, 2),), [[0, 1], [2, 3], [4, 5]]),
        ((CommGroup(CommGroupType.Orthogonal, 2),), [[0, 3], [1, 4], [2, 5]]),
        ((CommGroup(CommGroupType.Ungrouped, 0),), [[0], [1], [2], [3], [4], [5]]),
        ((2, 3), [[0, 2, 4], [1, 3, 5]]),
    ],
)
def test_groups_of_replicas(arguments, groups):
    settings, every = (
        VariableSettings(*arguments),
        VariableSettings(*arguments, VariableRetrievalMode.AllReplicas),
    )
    assert settings.groups(6) == every.groups(6) == groups
    assert (settings.getGroupCount(6), settings.getRealGroupSize(6)) == np.shape(groups)
    assert (settings.numReplicasReturningVariable(6), every.numReplicasReturningVariable(6)) == (
        len(groups),
        6,
    )
    whole = [len(groups), 7] if len(groups) > 1 else [7]
    assert (settings.shapeOnHost([7], 6), settings.shapeOnReplica(whole, 6, "w")) == (whole, [7])
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.zeros(whole, np.float32), every, "w")
    assert popart.Builder(builder.getModelProto()).getTensorShape(w) == builder.getTensorShape(w) == [7]
    assert stored_settings(onnx.load_from_string(builder.getModelProto())) == {"w": every}


def test_a_weight_keeps_its_first_axis_if_its_reader_needs_it():
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.zeros((3, 4), np.float32), VariableSettings(1, 2))
    assert builder.getTensorShape(builder.aiOnnx.matmul([builder.addInputTensor("FLOAT", [2, 3]), w])) == [
        2,
        4,
    ]


def test_stored_and_bad_variable_settings():
    proto, text = (
        onnx.ModelProto(),
        '{"version": 1, "type": "Orthogonal", "size": 2, "stride": 2, "mode": "AllReplicas"}',
    )
    entry = proto.metadata_props.add(key="__variable_settings::w", value=text)
    (settings,) = stored_settings(proto).values()
    assert settings.groups(8) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert settings.getRetrievalMode() is VariableRetrievalMode.AllReplicas
    assert settings.getSharedVariableDomain() == CommGroup(CommGroupType.Orthogonal, 2)
    entry.value = text.replace("1", "2")
    with pytest.raises(popart.popart_exception, match="its version is 2"):
        stored_settings(proto)
    for call, message in (
        (lambda: settings.groups(3), "cannot form groups of 2"),
        (lambda: settings.groups(6), "does not suit 6 replicas"),
        (lambda: settings.shapeOnReplica([3, 5], 4, "w"), "first axis must be 2"),
        (lambda: VariableSettings(VariableRetrievalMode.AllReduceReplicas).verify(), "not supported"),
        (lambda: VariableSettings(CommGroup(CommGroupType.Consecutive, 0)).verify(), "at least 1"),
    ):
        with refused(message):
            call()


@pytest.mark.parametrize("is_on", [True, False])
def test_training_plans_its_matmuls_as_fully_connected_layers(tmp_path, is_on):
    model = Classifier()
    session = new_session(model.builder, [model.loss], loss=model.loss, enableFullyConnectedPass=is_on)
    code = (popxl.export_poplar(session.ir, tmp_path) / "graphs_0.cpp").read_text()
    passes = set(re.findall(r'"fullyConnectedPass", "TRAINING_(\w+)"', code))
    assert passes == ({"FWD", "BWD", "WU"} if is_on else set())
