"""Sessions give back what they took."""

import gc
import json
import weakref

import pytest

from tests.robustness.programs import counter, in_new_python, unsanitized


@unsanitized
@pytest.mark.slow
def test_a_thousand_sessions_leave_no_memory_threads_or_files():
    script = """
        import gc, json, psutil
        from tests.robustness.programs import counter

        def usage_after(sessions):
            for index in range(sessions):
                made = counter(size=64 + index % 50)
                with made.session:
                    for _ in range(2):  # the second run keeps a packed copy of the weights
                        made.session.run({made.source: made.weights})
            del made
            gc.collect()
            process = psutil.Process()
            return process.memory_info().rss, len(gc.get_objects()), process.num_threads(), process.num_fds()

        print(json.dumps([usage_after(200), usage_after(1000)]))
    """
    before, after = json.loads(in_new_python(script))
    resident, objects, threads, files = (late - early for early, late in zip(before, after, strict=True))
    assert resident < 4 * 2**20  # one copy of each Session's weights would be 30 MB
    assert objects < 100
    assert (threads, files) == (0, 0)


@unsanitized
def test_kernels_share_their_working_memory():
    """The sort and the first convolution each need 32 MB of it. The second asks for a little more at each pixel."""
    script = """
        import numpy as np, psutil
        import popxl
        from popxl import ops

        def resident_after(function, *shapes):
            ir = popxl.Ir()
            with ir.main_graph:
                sources = [popxl.h2d_stream(shape, popxl.float32) for shape in shapes]
                y = ops.max(function(*map(ops.host_load, sources)))
                ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
            with popxl.Session(ir, "cpu") as session:
                session.run({source: np.zeros(source.shape, np.float32) for source in sources})
            return psutil.Process().memory_info().rss

        start = resident_after(ops.argsort, (2,))
        sorted_ = resident_after(ops.argsort, (2**22,))
        convolved = resident_after(ops.conv, (1, 2**16, 136), (32, 2**16, 4))
        causal = resident_after(lambda x, w: ops.conv(x, w, padding=(4095, 0), groups=2), (1, 2, 4096), (2, 1, 4096))
        print(sorted_ - start, causal - sorted_, convolved - sorted_)
    """
    first, *later = (int(growth) / 2**20 for growth in in_new_python(script).split())
    assert first > 30 and max(later) < 10


@pytest.mark.parametrize("runs", [False, True])
def test_a_dropped_session_frees_its_device_memory_without_the_collector(runs):
    made = counter()
    if runs:
        with made.session:
            made.run()
    ir, executable = made.session.ir, weakref.ref(made.session._state.executable)
    gc.disable()
    try:
        del made
        assert executable() is None and ir.main_graph.ops
    finally:
        gc.enable()
