"""A script for two instances of one replica, in which something goes wrong. Its arguments: what, and a folder."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import popdist
import popxl
from popxl import ops
from popxl.ops import collectives

IS_SECOND = popdist.getInstanceIndex() == 1


def session_of(build, size=2, debug=False):
    """A session that stores `build(t)`, and a function that runs it with `t` full of one number."""
    ir = popxl.Ir("popdist")
    with ir.main_graph:
        source = popxl.h2d_stream((size,), popxl.int32)
        result = build(ops.host_load(source))
        sink = popxl.d2h_stream(result.shape, result.dtype)
        ops.host_store(sink, result)
    session = popxl.Session(ir, debug=debug)
    return session, lambda value=1: session.run({source: np.full(size, value, np.int32)})[sink].tolist()


def total(t):
    return collectives.replicated_all_reduce(t)


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except popxl.errors.CoreError as error:
        return f"{type(error).__name__}: {error}"


def different_shapes():
    session, run = session_of(total, 3 if IS_SECOND else 2)
    with session:
        return outcome(run)


def different_branches():
    def build(t):
        ir = popxl.gcg().ir
        graphs = ir.create_graph(total, t), ir.create_graph(lambda t: t + 0, t)
        return ops.conditional(ops.cast(t[0], popxl.bool), *graphs, [t], [t])[0]

    session, run = session_of(build)
    with session:
        return [outcome(run, int(IS_SECOND)), run(4)]


def failure_within_a_run():
    session, run = session_of(lambda t: total(ops.remote_load(popxl.remote_buffer((2,), t.dtype), t[0]) + 3))
    with session:
        return [outcome(run, 9 * IS_SECOND), run(0)]


def counting_session(sums):
    """Each run adds 1 to a plain and a sharded variable, checks an index, and perhaps sums it first."""
    ir = popxl.Ir("popdist")
    with ir.main_graph, popxl.in_sequence():
        source, plain = popxl.h2d_stream((), popxl.int32), popxl.variable(0)
        sharded, shard = popxl.replica_sharded_variable(np.zeros(2, np.int32))
        index = ops.host_load(source)
        plain += total(popxl.constant(1)) - 1 if sums else 1
        shard += ops.gather(popxl.variable([1]), index)
    session = popxl.Session(ir)
    return session, lambda index=0: session.run({source: index}), plain, sharded


def bad_index_after_the_last_collective():
    session, run, plain, sharded = counting_session(sums=True)
    with contextlib.suppress(popxl.errors.RunError), session:
        run(), run(), run(int(IS_SECOND))
    with session:
        return [session.get_tensor_data(variable).tolist() for variable in (plain, sharded)]


def lone_exception_in_a_block():
    """The second instance leaves without waiting for the first, and joins its gather later."""
    session, run, plain, sharded = counting_session(sums=False)
    with contextlib.suppress(KeyError), session:
        run(), run()
        if IS_SECOND:
            raise KeyError
        popdist.synchronize()
    if IS_SECOND:
        popdist.synchronize()
    return [session.get_tensor_data(variable).tolist() for variable in (plain, sharded)]


def lone_read_of_shards():
    session, run = session_of(lambda t: total(t + popxl.replica_sharded_variable(np.arange(4), name="m")[1]))
    with session:
        run()
        (variable,) = (t for t in session.ir.main_graph.tensors if isinstance(t, popxl.tensor.Variable))
        return outcome(run) if IS_SECOND else outcome(session.get_tensor_data, variable)


def unequal_starts():
    def build(t):
        return total(t + popxl.variable(int(IS_SECOND), name="unseeded") + popxl.variable(5, name="seeded"))

    session, run = session_of(build)
    with session, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [run(), run(), [f"{Path(warning.filename).name}: {warning.message}" for warning in caught]]


def child_process():
    code = "import popdist, popxl; print(popdist.getInstanceIndex(), popxl.Ir('popdist').replication_factor)"
    return subprocess.check_output([sys.executable, "-c", code], text=True) if IS_SECOND else None


def has_joined_after_every_call():
    popdist.synchronize()
    joined = popdist.isBackendInitialized()
    popdist.finalizeBackend()
    return joined


def forked_child():
    if not IS_SECOND:
        return None
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return [pool.apply(has_joined_after_every_call), popdist.isBackendInitialized()]


def bad_value():
    def build(t):
        return ops.log(ops.cast(t, popxl.float32))

    session, run = session_of(build, debug=True)
    with session:
        return outcome(run, -1)


def survivable(folder):
    cases = (
        different_shapes,
        different_branches,
        failure_within_a_run,
        bad_index_after_the_last_collective,
        lone_exception_in_a_block,
        lone_read_of_shards,
        unequal_starts,
        child_process,
        forked_child,
        bad_value,
    )
    Path(folder, f"{int(IS_SECOND)}.json").write_text(json.dumps({case.__name__: case() for case in cases}))


def fatal(what):
    """Only the end of the job can stop the first instance, which never finishes by itself."""
    if IS_SECOND and what == "raise at once":
        raise OSError("the data set is missing")
    if IS_SECOND and what == "exit at once":
        sys.exit(3)
    session, run = session_of(total)
    with session:
        print(f"summed {run()}", flush=True)
        if not IS_SECOND:
            while what in ("kill", "return"):
                run()
            signal.pause()
        elif what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif what == "raise":
            raise ValueError("the batch is damaged")
        elif what == "exit":
            sys.exit(7)


if __name__ == "__main__":
    survivable(sys.argv[2]) if sys.argv[1] == "survivable" else fatal(sys.argv[1])
