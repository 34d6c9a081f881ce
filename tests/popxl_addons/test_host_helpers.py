import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.testing_utils import TensorInput, ops_of_type, run_module
from tests.building import store


def test_importing_needs_none_of_the_heavy_packages():
    heavy = "{'torch', 'wandb', 'mpi4py', 'transformers', 'scipy'}"
    script = f"""import sys
sys.modules["fcntl"] = None  # as on a system that lacks it
import popxl, popxl_addons
popxl_addons.initializers.truncated_normal((3,), popxl.float32).initialiser()
print(sorted({heavy} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_streams_are_found_by_attribute_name_position_and_slice(ir):
    streams = addons.InputStreams(words=((2, 3), popxl.int32), mask=popxl.TensorSpec((2,), popxl.float16))
    words, mask = streams
    assert (words.tensor_id, words.shape, mask.dtype) == ("words", (2, 3), popxl.float16)
    assert streams.words is streams["words"] is streams[0] is words
    assert list(streams[1:]) == [streams[-1]] == [mask]
    assert streams.items() == [("words", words), ("mask", mask)]
    assert "mask" in streams and "labels" not in streams
    assert addons.InputStreams.from_streams([mask, words]).keys() == ["mask", "words"]
    assert isinstance(addons.OutputStreams(loss=((), popxl.float32)).loss, popxl.DeviceToHostStream)
    with pytest.raises(AttributeError, match="words, mask"):
        _ = streams.labels
    with pytest.raises(KeyError, match="words, mask"):
        streams["labels"]
    with pytest.raises(TypeError, match="only DeviceToHostStreams"):
        addons.OutputStreams.from_streams([words])
    with pytest.raises(TypeError, match="pair"):
        addons.InputStreams(x=popxl.float32)


@pytest.mark.parametrize(
    ("group_size", "owners"), [(None, [0, 1, 2, 3]), (2, [0, 0, 1, 1]), (4, [0, 0, 0, 0])]
)
def test_a_seed_differs_by_group_and_lasts_between_runs(group_size, owners):
    ir = popxl.Ir(replication=4)
    with ir.main_graph, popxl.in_sequence():
        variable, seed = addons.seed_variable(7, group_size and ir.replica_grouping(group_size=group_size))
        out = popxl.d2h_stream((2,), popxl.uint32)
        with popxl.ipu(1):
            ops.host_store(out, seed.copy_to_ipu(1))
        seed += 1
    first = popxl.create_seeds(7, replicas=max(owners) + 1)
    with popxl.Session(ir) as session:
        for step in range(2):
            np.testing.assert_array_equal(session.run()[out], first.reshape(-1, 2)[owners] + step)
    np.testing.assert_array_equal(session.get_tensor_data(variable), first + 2)


def test_a_seed_moves_on_in_every_iteration_of_a_repeated_main_graph(ir):
    variable, seed = addons.seed_variable(7)
    seed += 1
    addons.transforms.repeat_graph.repeat_graph(ir.main_graph, 3)
    with popxl.Session(ir) as session:
        session.run()
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(variable), popxl.create_seeds(7) + 6)


def test_a_weights_dict_checks_data_and_feeds_a_session(ir):
    w = popxl.variable(np.zeros(2, np.float32), name="w")
    store(w)
    weights = addons.WeightsDict({w: np.float32([1, 2])})
    with pytest.raises(ValueError, match="w is float32, but its data is float64"):
        weights[w] = np.zeros(2)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        weights[w] = np.zeros(3, np.float32)
    session = popxl.Session(ir)
    session.write_variables_data(weights)
    assert session.get_tensor_data(w).tolist() == [1, 2]
    del weights[w]
    assert not weights


def test_the_timer_logs_and_tells_a_wandb_run(caplog, monkeypatch):
    summary = {}
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(summary=summary)))
    with caplog.at_level(logging.INFO), addons.timer("100% Build"), addons.timer("quiet", log_to_wandb=False):
        pass
    assert caplog.messages[0] == "Starting 100% Build"
    assert caplog.messages[-1].startswith("100% Build duration: ")
    assert list(summary) == ["100%_build_mins"]


def test_an_ordered_dict_is_indexed_by_position():
    assert addons.OrderedDict(b=1, a=2).idx(-1) == 2


def test_memory_proportions_follow_the_ipu(ir):
    def products(x):
        return x @ x, ops.gather(x, popxl.constant([0])), ops.conv(*[x.reshape((1, 1, 2, 2))] * 2)

    graphs = []
    for ipu in range(3):
        with popxl.ipu(ipu):
            graphs.append(ir.create_graph(products, popxl.TensorSpec((2, 2), popxl.float32)))
    addons.set_available_memory_proportion_by_ipu(ir, [0.1, 0.3])
    for graph, wanted in zip(graphs, [0.1, 0.3, 0.1], strict=True):
        hints = [v for op in graph.ops for name, v in op.attributes.items() if name.startswith("available")]
        assert np.hstack(hints).tolist() == [wanted] * 3
    with pytest.raises(ValueError, match="from 0 to 1"):
        addons.set_available_memory_proportion_by_ipu(ir, [0.2, 20])

    addons.disable_fc_pass(ir)
    addons.enable_fc_pass(addons.GraphWithNamedArgs(graphs[1]))
    assert [graph.outputs[0].producer.tags["use_fc_pass"] for graph in graphs] == [False, True, False]


def test_an_unknown_level_of_patterns_is_refused(ir):
    addons.patterns.apply_pre_alias_patterns(ir, level="default")
    with pytest.raises(KeyError, match="minimal"):
        addons.patterns.apply_pre_alias_patterns(ir, level="most")


def test_ops_are_counted_by_name_function_or_class(ir):
    layer = ir.create_graph(lambda x: x @ x + 1, popxl.TensorSpec((2, 2), popxl.float32))
    assert [ops_of_type(layer.ops, kind) for kind in ("add", ops.matmul, ops.mul, popxl.Op)] == [1, 1, 0, 2]


@pytest.mark.parametrize(("level", "shown"), [(None, ["loud"]), ("debug", ["quiet", "loud"]), ("50", [])])
def test_prints_obey_the_model_log_level(level, shown, ordered_ir, monkeypatch, capfd):
    monkeypatch.setenv("MODEL_LOG_LEVEL", level or "")
    t = addons.print_tensor(popxl.variable([1, 2]), "quiet")
    addons.print_text("loud", level=logging.WARNING)
    with pytest.raises(TypeError, match="level by keyword"):
        addons.print_text("lost", logging.WARNING)
    store(t)
    with popxl.Session(ordered_ir) as session:
        session.run()
    printed = capfd.readouterr().err
    assert [word for word in ("quiet", "loud") if word in printed] == shown


class Affine(addons.Module):
    def build(self, x, offsets, power=1, *, y):
        w = self.add_variable_input("w", lambda: np.ones(2, np.float32))
        return x * w + offsets[0] - offsets[1], y * power


@pytest.mark.parametrize("weights", [{"w": [2, 3]}, lambda variables: {variables.w: np.float32([2, 3])}])
def test_run_module(weights):
    x, y, a, b = (TensorInput(np.float32(data)) for data in ([1, 10], 4, 5, 1))
    first, second = run_module(Affine(), y=y, offsets=[a, b], x=x, power=2, weights=weights)
    assert (first.tolist(), second.tolist()) == ([6, 34], 8)
