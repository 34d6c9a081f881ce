"""What the engine refuses: plans when they load, and arrays when they are bound or streamed."""

import _popxl_engine
import numpy as np
import pytest

# The slots of `base_plan`, each of 16 bytes.
WRITABLE, OTHER, CONSTANT, PARAMETER, UNBOUND = range(5)
CALLEE, ENTRY = 0, 1
CALL = CALLEE, [(WRITABLE, 0)], 1


def base_plan():
    """Two replicas in one group, a stream each way, and an entry function that is still empty."""
    plan = _popxl_engine.Plan(2)
    for writable, external in [(True, True), (True, True), (False, True), (True, False), (False, False)]:
        plan.add_slot(16, 4, writable, external)
    plan.add_input(16)
    plan.add_output(16)
    plan.add_grouping([[0, 1]])
    plan.begin_function([PARAMETER])
    plan.begin_function([])
    return plan


def view(slot=WRITABLE, offset=0, dtype="int32", shape=(4,), strides=(1,)):
    return slot, offset, dtype, shape, strides


def reading(**changes):
    return lambda plan: plan.kernel("copy", [view(**changes)], [view(OTHER)], {}, None)


def mapping(name, inputs, outputs):
    return lambda plan: plan.kernel(name, [view()], [view(OTHER)], {}, (inputs, [], [0], outputs))


def borrowing(nbytes, alignment, writable):
    return lambda plan: plan.host_load(0, view(plan.add_slot(nbytes, alignment, writable, False)), True)


def loading_entry(borrow=False, **changes):
    """Of a table of two entries."""
    operands = {
        "table": view(CONSTANT),
        "sources": view(OTHER, shape=[2]),
        "offset": view(OTHER, 8, shape=[1]),
        "target": view(shape=[2]),
    }
    return lambda plan: plan.entry_load(*(operands | changes).values(), borrow)


@pytest.mark.parametrize(
    ("count", "steps", "message"),
    [
        (5, [4], "outside"),
        (2, [-4], "outside"),
        (3, [2], "misaligned"),
        (2**62, [8], "large"),
        (2, [0, 0], "steps"),
    ],
)
def test_a_stepping_argument_stays_inside_its_slot(count, steps, message):
    plan = base_plan()
    callee = plan.begin_function([plan.add_slot(4, 4, True, False)])
    plan.begin_function([])
    plan.stepping_call(callee, [(WRITABLE, 0)], 4, [4])
    _popxl_engine.Executor(plan)
    plan.stepping_call(callee, [(WRITABLE, 0)], count, steps)
    with pytest.raises(ValueError, match=message):
        _popxl_engine.Executor(plan)


def passing_to(nbytes, alignment, argument):
    def change(plan):
        callee = plan.begin_function([plan.add_slot(nbytes, alignment, True, False)])
        plan.begin_function([])
        plan.call((callee, [argument], 1))

    return change


def claiming(slot):
    return lambda plan: (plan.begin_function([slot]), plan.begin_function([]))


BAD_PLANS = [
    (lambda plan: plan.begin_function([UNBOUND]), "entry function that has no parameters"),
    (lambda plan: plan.add_slot(-1, 4, True, True), "slot's size"),
    (lambda plan: plan.add_slot(2**60, 4, True, True), "slot's size"),
    (lambda plan: plan.add_slot(4, 0, True, True), "power of two"),
    (lambda plan: plan.add_slot(12, 12, True, True), "power of two"),
    (lambda plan: plan.add_input(-1), "stream's size"),
    (lambda plan: plan.add_output(2**60), "stream's size"),
    (lambda plan: plan.add_grouping([[0, 1], []]), "of one size"),
    (lambda plan: plan.add_grouping([]), "each replica once"),
    (lambda plan: plan.add_grouping([[0, 0]]), "each replica once"),
    (lambda plan: plan.add_grouping([[0, 2]]), "each replica once"),
    (claiming(WRITABLE), "bound in two ways"),
    (claiming(PARAMETER), "bound in two ways"),
    (claiming(9), "unknown slot"),
    (reading(slot=9), "unknown slot"),
    (reading(slot=_popxl_engine.INDEX_SLOT), "unknown slot"),
    (reading(slot=PARAMETER), "before it is bound"),
    (reading(slot=UNBOUND), "before it is bound"),
    (reading(dtype="int3"), "unknown dtype"),
    (reading(strides=()), "one stride per axis"),
    (reading(shape=[1] * 33, strides=[1] * 33), "too many axes"),
    (reading(shape=[-1]), "negative extent"),
    (reading(shape=[2**40, 2**40], strides=[0, 0]), "too large"),
    (reading(strides=[2**62]), "too large"),
    (reading(offset=2**62), "offset is too large"),
    (reading(offset=4), "outside its slot"),
    (reading(offset=8, strides=[-1]), "outside its slot"),
    (reading(offset=20, shape=[0]), "outside its slot"),
    (reading(offset=2, shape=[1]), "misaligned"),
    (reading(dtype="int64", shape=[1]), "misaligned"),
    (lambda plan: plan.kernel("copy", [view()], [view(CONSTANT)], {}, None), "read-only slot is written"),
    (lambda plan: plan.kernel("teleport", [], [], {}, None), "teleport: no kernel has this name"),
    (mapping("map", [view(offset=4)], [view(OTHER)]), "outside its slot"),
    (mapping("map", [view(_popxl_engine.INDEX_SLOT, strides=())], [view(OTHER)]), "one stride per axis"),
    (mapping("map", [view()], [view(CONSTANT)]), "read-only slot is written"),
    (mapping("copy", [view()], [view(OTHER)]), "takes no map"),
    (lambda plan: plan.call((ENTRY, [], 1)), "only earlier ones"),
    (lambda plan: plan.call((-1, [], 1)), "only earlier ones"),
    (lambda plan: plan.call((CALLEE, [(WRITABLE, 0)], -1)), "cannot be negative"),
    (lambda plan: plan.call((CALLEE, [], 1)), "one argument per parameter"),
    (passing_to(4, 4, (WRITABLE, -4)), "outside its slot"),
    (passing_to(16, 4, (WRITABLE, 4)), "outside its slot"),
    (passing_to(8, 8, (WRITABLE, 0)), "misaligned"),
    (passing_to(4, 4, (CONSTANT, 0)), "read-only slot is written"),
    (lambda plan: plan.branch(view(dtype="int8", shape=[1]), CALL, CALL), "one bool"),
    (lambda plan: plan.branch(view(dtype="bool", shape=[1]), CALL, (ENTRY, [], 1)), "only earlier ones"),
    (lambda plan: plan.suspend(view(dtype="bool"), [], 0), "one bool"),
    (lambda plan: plan.suspend(None, [view(strides=[0])], 0), "contiguous"),
    (lambda plan: plan.host_load(1, view(), False), "unknown input stream"),
    (lambda plan: plan.host_load(0, view(shape=[3]), False), "one whole transfer"),
    (lambda plan: plan.host_load(0, view(CONSTANT), False), "read-only slot is written"),
    (lambda plan: plan.host_load(0, view(CONSTANT), True), "bound in two ways"),
    (borrowing(16, 4, True), "borrowed slot"),
    (borrowing(32, 4, False), "borrowed slot"),
    (borrowing(16, 32, False), "borrowed slot"),
    (loading_entry(target=view(shape=[3])), "one whole entry"),
    (loading_entry(target=view(shape=[0])), "one whole entry"),
    (loading_entry(sources=view(OTHER)), "source for each entry"),
    (loading_entry(offset=view(OTHER)), "four bytes"),
    (loading_entry(True, target=view(UNBOUND, shape=[2])), "one entry long"),
    (lambda plan: plan.entry_release(9), "unknown slot"),
    (lambda plan: plan.set_scratch(CONSTANT, 16), "scratch slot"),
    (lambda plan: plan.host_store(1, view()), "unknown output stream"),
    (lambda plan: plan.host_store(0, view(shape=[3])), "one whole transfer"),
    (lambda plan: plan.exchange(1, view(), view(OTHER), 0), "unknown grouping"),
    (lambda plan: plan.exchange(0, view(shape=[3]), view(OTHER), 0), "one part or as many"),
    (lambda plan: plan.exchange(0, view(shape=[1]), view(shape=[2]), 0), "overlap"),
    (lambda plan: plan.exchange(0, view(), view(CONSTANT), 0), "read-only slot is written"),
    (lambda plan: plan.permute(0, view(shape=[1]), view(OTHER), 0, [1, 0]), "as much as it receives"),
    (lambda plan: plan.permute(0, view(), view(OTHER), 0, [0, 2]), "a sender in the group"),
    (lambda plan: plan.permute(0, view(), view(OTHER), 0, [0]), "sender in the group for each"),
    (lambda plan: plan.loop(view(), CALL), "condition is one bool"),
]


@pytest.mark.parametrize(("change", "message"), BAD_PLANS, ids=[message for _, message in BAD_PLANS])
def test_bad_plans(change, message):
    plan = base_plan()
    with pytest.raises(ValueError, match=message):
        change(plan)
        _popxl_engine.Executor(plan)


def test_a_plan_needs_a_replica_and_a_function():
    with pytest.raises(ValueError, match="needs a replica"):
        _popxl_engine.Executor(_popxl_engine.Plan(0))
    with pytest.raises(ValueError, match="entry function"):
        _popxl_engine.Executor(_popxl_engine.Plan(1))
    with pytest.raises(ValueError, match="begin a function first"):
        _popxl_engine.Plan(1).call(CALL)


def room(words=8):
    return np.zeros(words, np.int32)


@pytest.mark.parametrize(
    ("sources", "offset", "message"),
    [
        ([0, 0], 2, "outside its table"),
        ([0, 0], -1, "outside its table"),
        ([2, 0], 0, "unknown loan"),
        ([0, 1], 1, "outside its loan"),
    ],
)
def test_an_entry_is_checked_when_it_is_loaded(sources, offset, message):
    plan = base_plan()
    loading_entry()(plan)
    executor = _popxl_engine.Executor(plan)
    for replica in range(2):
        for slot in (WRITABLE, OTHER, CONSTANT):
            executor.bind(slot, replica, np.int32([*sources, offset, 0]))
    executor.lend(1, room(3), 0, None)
    with pytest.raises(ValueError, match=message):
        executor.run([room()], [room()], 1)


BAD_USES = [
    (lambda executor: executor.bind(PARAMETER, 0, room()), "not an external slot"),
    (lambda executor: executor.bind(-1, 0, room()), "not an external slot"),
    (lambda executor: executor.bind(WRITABLE, 2, room()), "unknown replica"),
    (lambda executor: executor.bind(WRITABLE, 0, room(3)), "too small"),
    (lambda executor: executor.bind(WRITABLE, 0, room()[::2]), "not contiguous"),
    (lambda executor: executor.bind(WRITABLE, 0, room().view(np.uint8)[1:]), "misaligned"),
    (lambda executor: executor.bind(WRITABLE, 0, np.frombuffer(bytes(16), np.int32)), "read-only"),
    (lambda executor: executor.run([], [room()], 1), "one array per stream"),
    (lambda executor: executor.run([room()], [room()], 0), "room for a transfer"),
    (lambda executor: executor.run([room(7)], [room()], 1), "too small"),
    (lambda executor: executor.run([room(16)], [room()], 2), "too small"),
    (lambda executor: executor.run([room(9).view(np.uint8)[1:33].view(np.int32)], [room()], 1), "misaligned"),
    (lambda executor: executor.run([room()], [np.frombuffer(bytes(32), np.int32)], 1), "read-only"),
    (lambda executor: executor.run([room()], [np.zeros(8, object)], 1), "Python objects"),
    (lambda executor: executor.resume(), "no run is under way"),
]


@pytest.mark.parametrize(("use", "message"), BAD_USES, ids=[message for _, message in BAD_USES])
def test_bad_uses_leave_the_executor_usable(use, message):
    executor = _popxl_engine.Executor(base_plan())
    for slot in (WRITABLE, OTHER, CONSTANT):
        for replica in (0, 1):
            executor.bind(slot, replica, room())
    with pytest.raises(ValueError, match=message):
        use(executor)
    assert executor.run([room()], [room()], 1)


def test_every_external_slot_needs_memory():
    executor = _popxl_engine.Executor(base_plan())
    for _ in range(6):
        executor.bind(WRITABLE, 0, room())
    with pytest.raises(ValueError, match="has no memory"):
        executor.run([room()], [room()], 1)


def test_bad_settings():
    for count in (0, 1025):
        with pytest.raises(ValueError, match="thread count"):
            _popxl_engine.set_thread_count(count)
    with pytest.raises(ValueError, match="instruction set"):
        _popxl_engine.set_active_isa("mmx")
