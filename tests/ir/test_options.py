"""Each setting reaches the Program's Numerics, changes no result, or is refused at its line."""

import copy
import dataclasses
import operator
import pickle

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.compiler import Numerics
from popxl.errors import CoreError
from popxl_addons.layers import Conv2D
from tests.building import refused, store

HALF, MODE = popxl.float16, "debug.nanOverflowMode"


@pytest.fixture(params=[lambda: popxl.Ir().options, popart.SessionOptions], ids=["popxl", "popart"])
def options(request):
    return request.param()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("enableStochasticRounding", np.True_, {"stochastic_rounding": True}),
        ("stochasticRoundingSeed", np.int64(3), {"seed": 3}),
        ("enableFloatingPointChecks", 1, {"traps": {"invalid", "divide", "overflow"}}),
        ("partialsTypeMatMuls", "HALF", {"matmul_partials": HALF}),
        ("matmulOptions", {"partialsType": "half"}, {"matmul_partials": HALF}),
        ("matmulOptions", {"availableMemoryProportion": "0.25"}, {"matmul_proportion": 0.25}),
        ("convolutionOptions", {"partialsType": "half"}, {"conv_partials": HALF}),
        ("convolutionOptions", {"availableMemoryProportion": 0}, {"conv_proportion": 0}),
        ("engineOptions", {MODE: "true"}, {"overflow": "nan"}),
        ("engineOptions", {MODE: "false"}, {"overflow": "saturate"}),
        ("engineOptions", {"debug.floatPointOpException": "true"}, {"traps": {"invalid"}}),
        ("engineOptions", {"prng.enableStochasticRounding": "true"}, {"stochastic_rounding": True}),
        ("engineOptions", {"prng.seed": "7"}, {"seed": 7}),
        ("engineOptions", {"debug.floatPointOpException": "false", "debug.allowOutOfMemory": "true"}, {}),
        ("engineOptions", {"target.deterministicWorkers": "portable", "opt.useAutoloader": "true"}, {}),
        ("convolutionOptions", {"enableConvDithering": "true", "enableFastReduce": "true"}, {}),
        ("lstmOptions", {"numShards": "2", "partialsType": "float"}, {}),
    ],
)
def test_a_setting_reaches_the_numerics_and_survives_copies(options, name, value, expected):
    setattr(options, name, value)
    for each in (options, copy.deepcopy(options), pickle.loads(pickle.dumps(options))):
        assert Numerics.of(each) == Numerics(**expected)
        assert getattr(each, name) == value
        with refused(ValueError, "nanOverflowMode"):
            each.engineOptions[MODE] = "yes"


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("partialsTypeMatMuls", "fp16", ValueError, "'half', 'float', not 'fp16'"),
        ("partialsTypeMatMuls", HALF, ValueError, "one of"),
        ("enableStochasticRounding", "false", TypeError, "True or False, not 'false'"),
        ("groupNormStridedChannelGrouping", 2, TypeError, "True or False"),
        ("stochasticRoundingSeed", 1.5, TypeError, "an integer"),
        ("numIOTiles", -32, ValueError, "from 0"),
        ("enableNonStableSoftmax", True, ValueError, "would change results"),
        ("engineOptions", MODE, TypeError, "a dict"),
        ("engineOptions", {MODE: False}, ValueError, "'true', 'false'"),
        ("engineOptions", {"nanOverflowMode": "true"}, ValueError, f"Did you mean '{MODE}'"),
        ("engineOptions", {"prng.seed": "1.5"}, ValueError, "an integer"),
        ("engineOptions", {"prng.other": "true"}, ValueError, "random numbers"),
        ("matmulOptions", {"availableMemoryProportion": "60"}, ValueError, "write 0.6"),
        ("matmulOptions", {"availableMemoryProportion": "nan"}, ValueError, "from 0 to 1"),
        ("matmulOptions", {"disableSRForAMPVertices": "true"}, ValueError, "would change results"),
        ("convolutionOptions", {"partials_type": "half"}, ValueError, "Did you mean 'partialsType'"),
        ("convolutionOptions", {"partialsType": "fp16"}, ValueError, "'half', 'float'"),
        ("lstmOptions", {"partialsType": "half"}, ValueError, "float32"),
    ],
)
def test_a_bad_value_is_refused_at_its_line(options, name, value, error, words):
    before = copy.deepcopy(options)
    with refused(error, words):
        setattr(options, name, value)
    assert options == before


def test_every_way_into_a_dict_is_checked(options):
    engine, bad = options.engineOptions, {"opt.fine": "1", MODE: "maybe"}
    for change in (engine.update, lambda d: engine.update(**d), lambda d: operator.ior(engine, d)):
        with refused(ValueError, "maybe"):
            change(bad)
    with refused(ValueError, "maybe"):
        engine.setdefault(MODE, "maybe")
    assert dataclasses.asdict(options)["engineOptions"] == {}


def test_a_dict_that_the_user_holds_still_acts_and_is_still_checked(options):
    held = options.engineOptions = {"prng.seed": "1"}
    held[MODE] = "true"
    del held["prng.seed"]
    assert Numerics.of(copy.deepcopy(options)) == Numerics(overflow="nan")
    options.engineOptions[MODE] = "false"
    assert Numerics.of(options) == Numerics(overflow="saturate")
    held[MODE] = "maybe"
    with refused(ValueError, "maybe"):
        Numerics.of(options)


def test_the_environment_overrides_engine_options(options, monkeypatch):
    options.engineOptions[MODE] = "true"
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"debug.nanOverflowMode": false, "autoReport.all": "true"}')
    assert Numerics.of(options).overflow == "saturate"
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"debug.nanOverflowMode": "maybe"}')
    with refused(ValueError, "POPLAR_ENGINE_OPTIONS.*maybe"):
        Numerics.of(options)


def test_an_ir_refuses_what_only_popart_acts_on(ir):
    with refused(ValueError, "make up inputs"):
        ir.options.syntheticDataMode = popart.SyntheticDataMode.Zeros
    with refused(ValueError, "accumulate"):
        ir.options.accumulationFactor = 4


def test_the_options_for_replicas_are_the_replication_factor(ir):
    ir.options.replicatedGraphCount = 3
    assert ir.replication_factor == 1
    ir.options.enableReplicatedGraphs = True
    assert ir.replication_factor == ir.instance_replication_factor == 3
    ir.replication_factor = 4
    assert (ir.options.enableReplicatedGraphs, ir.options.replicatedGraphCount) == (True, 4)
    with refused(ValueError, "replicatedGraphCount must be from 1"):
        ir.options.replicatedGraphCount = 0
    ir.options.replicatedGraphCount = 2
    sink = store(ops.collectives.replicated_all_reduce(popxl.variable(1.5)))
    with popxl.Session(ir) as session:
        assert session.run()[sink].tolist() == [3, 3]
    with refused(RuntimeError, "cannot change"):
        ir.options.enableReplicatedGraphs = False
    assert ir.replication_factor == 2


def test_the_number_of_shards_is_checked_before_a_buffers_shape(ir):
    ir.replication_factor = 8
    for shards in (3, 8):
        with refused(ValueError, "shard_over must divide"):
            popxl.replica_sharded_buffer((5,), popxl.float32, ir.replica_grouping(group_size=4), shards)


@pytest.mark.parametrize("name", ["accumulationFactor", "replicatedGraphCount"])
@pytest.mark.parametrize(("value", "error"), [(0, CoreError), (2.5, TypeError), ("4", TypeError)])
def test_popart_refuses_a_bad_count_at_its_line(name, value, error):
    with refused(error, name):
        setattr(popart.SessionOptions(), name, value)


@pytest.mark.parametrize("share", [60, -0.1, float("nan")])
def test_a_memory_proportion_lies_from_0_to_1(ir, share):
    x, at = popxl.variable(np.ones((1, 1, 2, 2), np.float16)), popxl.variable([0])
    for build in (
        lambda: ops.matmul(x, x, available_memory_proportion=share),
        lambda: ops.conv(x, x, available_memory_proportions=[share]),
        lambda: ops.gather(x, at, available_memory_proportion=share),
        lambda: popxl.editing.set_hint((x @ x).producer, "available_memory_proportion", share),
        lambda: Conv2D(1, 1, available_memory_proportions=[share]),
    ):
        with refused(ValueError, "from 0 to 1"):
            build()
