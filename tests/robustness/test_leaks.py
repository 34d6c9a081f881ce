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
