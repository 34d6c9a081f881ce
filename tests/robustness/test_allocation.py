"""An allocation that fails is a MemoryError that says what was wanted, and leaves things usable."""

import sys

import psutil
import pytest

import popxl
from popxl import ops
from tests.building import refused, store
from tests.robustness.programs import counter, in_new_python, unsanitized


def needing(nbytes, replicas=1, tensors=1):
    with popxl.Ir(replicas).main_graph as main:
        wide = ops.broadcast_to(popxl.variable(1.0), (nbytes // 4,))
        with popxl.in_sequence():
            for t in [ops.cumsum(wide) for _ in range(tensors)]:
                store(ops.sum(t))
    return main.ir


@unsanitized
@pytest.mark.parametrize("tensors", [4, 8])  # beyond any address space, and beyond what the engine accepts
def test_temporaries_that_no_machine_has(tensors):
    ir = needing(2**46, tensors=tensors)
    with refused(MemoryError, "cannot provide .* bytes of temporaries"):
        popxl.Session(ir)
    assert not popxl.estimate(ir).fits


@unsanitized
@pytest.mark.skipif(sys.platform != "linux", reason="other systems grow their swap space")
def test_replicas_that_fit_only_one_at_a_time(monkeypatch):
    with open("/proc/sys/vm/overcommit_memory") as policy:
        if policy.read().strip() != "0":
            pytest.skip("this system does not judge an allocation by its size alone")
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    session = popxl.Session(needing(memory // 16, replicas=32))
    with refused(MemoryError, "for each of 32 replicas"), session:
        pass
    assert not session.is_attached


@unsanitized
def test_outputs_that_no_machine_has():
    made = counter()
    with made.session:
        made.session.ir.num_host_transfers = 2**46
        with pytest.raises(MemoryError, match="allocate"):
            made.session.run({})
        made.session.ir.num_host_transfers = 1
        assert made.run() == 1


@unsanitized
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_run_that_gets_no_threads_and_no_working_memory():
    script = """
        import resource, psutil, popxl
        import _popxl_engine
        from popxl import ops
        from tests.robustness.programs import counter, optional_work

        def sort(one):
            return ops.cast(ops.sum(ops.argsort(ops.broadcast_to(one, (2**30,)), k=1)), popxl.float32)

        (session, run), made = optional_work(sort), counter()
        _popxl_engine.set_thread_count(512)  # their stacks do not fit
        room = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        with session, made.session:
            try:
                run(True)
            except MemoryError as error:
                print(error)
            print(run(False), made.run())
    """
    output = in_new_python(script)
    assert "cannot provide the working memory" in output and output.endswith("2.0 1")
