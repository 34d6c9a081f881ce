"""A BadValueError says which execution of an op met the value."""

import functools
import inspect
import pickle

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.backends import ReferenceBackend
from popxl.compiler import current_location
from popxl.errors import BadValueError
from popxl_addons.trainer import Step, StepPlan, StepSession
from tests.building import spec, store
from tests.popart.models import PIPELINED, Classifier, accumulating, replicated, run

WAYS = [
    popxl.CompilationOptions(),
    popxl.CompilationOptions(disabled=["inline", "fuse", "prune", "forward_copies", "coalesce_copies"]),
    popxl.CompilationOptions(backend=ReferenceBackend()),
]


def line():
    return inspect.currentframe().f_back.f_lineno


def failures(ir, stream, all_data):
    """The error for each array, which is the same however the program is compiled."""
    found = []
    for options in WAYS:
        found.append([])
        with popxl.Session(ir, options=options, debug=True) as session:
            for data in all_data:
                with pytest.raises(BadValueError) as caught:
                    session.run({stream: data})
                found[-1].append(caught.value)
    assert all(
        [(e.args, vars(e)) for e in errors] == [(e.args, vars(e)) for e in found[0]] for errors in found
    )
    return found[0]


def ones_but(shape, *positions, value=-1):
    data = np.ones(shape, np.float32)
    for position in positions:
        data[position] = value
    return data


def test_layers_that_share_a_graph_are_told_apart_in_nested_loops_and_replicas():
    ir, lines = popxl.Ir(replication=2), {}
    ir.num_host_transfers = 12

    def layer():
        with popxl.name_scope("mlp"), popxl.ipu(1):
            _, lines["op"] = ops.host_store(sink, ops.sqrt(ops.host_load(source))), line()

    def layers():
        graph = None
        for index in range(2):
            with popxl.name_scope(f"layer{index}"):
                graph = graph or ir.create_graph(layer)
                _, lines["call"] = ops.call(graph), line()

    with ir.main_graph, popxl.name_scope("model"):
        source, sink = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
        inner = ir.create_graph(layers)
        ops.repeat(ir.create_graph(lambda: ops.repeat(inner, 3)), 2)
    data = [ones_but((12, 2), (transfer, transfer % 2)) for transfer in range(12)]
    *errors, both = failures(ir, source, [*data, ones_but((12, 2), (5, 0), (2, 1))])
    for transfer, error in enumerate(errors):
        assert error.name_scopes == ("model", f"layer{transfer % 2}", "mlp")
        assert (error.iterations, error.ipu, error.replica) == (divmod(transfer // 2, 3), 1, transfer % 2)
    assert both.replica == 0
    error = pickle.loads(pickle.dumps(errors[11]))
    assert [call.kind for call in error.calls] == ["repeat", "repeat", "call"]
    assert (error.kind, error.source.line, error.micro_batch) == ("sqrt", lines["op"], None)
    text = str(error).splitlines()
    assert text[1:3] == ["  on IPU 1, replica 1", f"  in the call at {__file__}:{lines['call']} (in layer1)"]
    assert text[3].startswith("  in iteration 2 of the repeat at") and "subgraph" not in str(error)


@pytest.mark.parametrize("steps", [1, 5])
def test_a_pipeline_names_the_micro_batch_as_it_fills_runs_and_drains(steps):
    ir = popxl.Ir()
    ir.num_host_transfers = steps
    with ir.main_graph, popxl.name_scope("net"), popxl.extending.recording(ir.main_graph) as added:
        source = popxl.h2d_stream((3,), popxl.float32)
        for stage in range(3):
            with popxl.ipu(stage), popxl.editing.tagging(popxl.editing.STAGE_TAG, stage):
                x = ops.host_load(source) if stage == 0 else x  # noqa: F821
                x = x + ops.sqrt(x[stage]) * 0
                x = x.copy_to_ipu(stage + 1) if stage < 2 else store(x)
    with ir.main_graph, popxl.name_scope("net"):
        addons.transforms.pipelining.pipeline_ops({op: op.stage for op in added}, steps)
    places = list(np.ndindex(steps, 3))
    data = [ones_but((steps, 3), place) for place in places] + [ones_but((steps, 3), -1, value=np.nan)]
    *errors, load = failures(ir, source, [array[0] if steps == 1 else array for array in data])
    for (micro_batch, stage), error in zip(places, errors, strict=True):
        assert (error.micro_batch, error.stage, error.ipu, error.calls) == (micro_batch, stage, stage, ())
        assert error.name_scopes == ("net",)
        assert f"in micro-batch {micro_batch}, pipeline stage {stage}" in str(error)
    assert (load.kind, load.micro_batch) == ("host_load", steps - 1)


@pytest.mark.parametrize(("io_mode", "steps"), [("compute", 3), ("io_overlapped", 2), ("io_overlapped", 5)])
def test_batch_serialisation_names_the_micro_batch(io_mode, steps):
    ir = popxl.Ir()
    ir.num_host_transfers, ir.options.numIOTiles = steps, 32
    with ir.main_graph:
        source, sink = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
        graph = ir.create_graph(ops.sqrt, spec())
        loads, stores = {graph.inputs[0]: source}, {graph.outputs[0]: sink}
        serial = addons.batch_serialise(
            addons.GraphWithNamedArgs(graph), steps, loads, stores, {}, io_mode=io_mode
        )
        serial.graph.call(0)
    errors = failures(ir, source, [ones_but(steps, i, value=v) for v in (-1, np.nan) for i in range(steps)])
    expected = [(kind, i, 1) for kind in ("sqrt", "host_load") for i in range(steps)]
    assert [(error.kind, error.micro_batch, len(error.calls)) for error in errors] == expected


@pytest.mark.parametrize("pipelined", [False, True])
def test_the_trainer_names_the_batch_and_the_micro_batch_of_a_gradient(pipelined):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": self[1](self[0](x).abs().sqrt()).sum()}

    layers = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    model = popxl.from_torch(Net(*layers), (torch.ones(1, 1),), ipus={"1": 1})
    model.ir.options.enableFloatingPointChecks = True
    sgd = functools.partial(addons.optimizers.SGD, lr=0.01)
    plan = StepPlan(loss="loss", optimizer=sgd, accumulation=4, device_iterations=2, pipelined=pipelined)
    with StepSession(Step(model, plan)) as session:
        for batch, micro_batch in np.ndindex(2, 4):
            with pytest.raises(BadValueError, match="the gradient of sqrt") as caught:
                session(ones_but((2, 4, 1, 1), (batch, micro_batch), value=0))
            assert (caught.value.iterations, caught.value.micro_batch) == ((batch,), micro_batch)


def test_an_index_check_is_placed_within_a_custom_op_and_a_branch():
    @popxl.custom_op
    def lookup(index):
        return ops.gather(popxl.constant([1.0, 2.0]), index)

    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream((1,), popxl.int32)
        index = ops.host_load(source)
        branch = ir.create_graph(lambda i: lookup(i), index)
        store(ops.conditional(ops.cast(index, popxl.bool), branch, branch, [index], [index])[0])
    (error,) = failures(ir, source, [np.int32([2])])
    kinds = [error.kind, *(call.kind.partition(".")[0] for call in error.calls)]
    assert kinds == ["gather", "conditional", "custom"]


def test_repeated_frames_are_collapsed():
    ir = popxl.Ir()
    with ir.main_graph:
        source, graph = popxl.h2d_stream((), popxl.float32), ir.create_graph(ops.sqrt, spec())
        for _ in range(40):
            graph = ir.create_graph(lambda x, inner=graph: ops.call(inner, x), spec())
        store(ops.call(graph, ops.host_load(source))[0])
    (error,) = failures(ir, source, [np.float32(-1)])
    assert len(error.calls) == 41 and ", 40 deep" in str(error) and len(str(error).splitlines()) == 5


def test_a_handler_can_ask_where_it_is():
    ir, seen = popxl.Ir(), []
    with ir.main_graph:
        body = ir.create_graph(
            lambda: popxl.call_host(lambda _: seen.append(current_location().iterations), [])
        )
        ops.repeat(body, 1)
        ops.repeat(body, 2)
    with popxl.Session(ir) as session:
        session.run()
    assert seen == [(0,), (0,), (1,)]
    with pytest.raises(RuntimeError, match="only inside a handler"):
        current_location()


def test_a_popart_pipeline_names_the_node_the_batch_and_the_micro_batch():
    model, options = Classifier((0, 1)), {**PIPELINED, **accumulating(5), **replicated(2)}
    session = model.training(batches=2, ipus=4, enableFloatingPointChecks=True, **options)
    for at in [(0, 0, 1), (1, 3, 0), (1, 4, 1)]:
        for stage, name, value, node in [
            (0, "x", 3e38 * np.sign(model.weights["fc.0"][:, 0]), "Gemm:0"),
            (1, "labels", 99, "Nll:0"),
        ]:
            data = model.data(2, 5, 2)
            data[name][at] = value
            with pytest.raises(BadValueError) as caught:
                run(session, data)
            error = caught.value
            assert (*error.iterations, error.micro_batch, error.replica) == at
            assert (error.ipu, error.stage, error.name_scopes) == (stage, stage, (node,))
