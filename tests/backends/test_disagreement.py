"""Replicas that take different branches around collectives."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import RunError
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from tests.ops.programs import BACKENDS, build

X = np.float32([[1], [2], [4], [8]])


@pytest.fixture(params=BACKENDS)
def branching(request):
    """Makes `run(conditions)` for four replicas that each apply one of two functions to their row of X."""

    def runner(then_function, else_function, after=ops.identity):
        def program(condition, t):
            graphs = [popxl.gcg().ir.create_graph(f, t) for f in (then_function, else_function)]
            return after(ops.conditional(condition, *graphs, [t], [t])[0])

        ir, (conditions, data), (output,) = build(program, [np.zeros(4, bool), X], replicas=4)
        session = popxl.Session(ir, options=popxl.CompilationOptions(backend=BACKENDS[request.param]()))

        def run(*taken):
            with session:
                return session.run({conditions: np.array(taken, bool), data: X})[output].ravel().tolist()

        return run

    return runner


def total(t):
    return replicated_all_reduce(t)


def pair_total(t):
    return replicated_all_reduce(t, group=popxl.gcg().ir.replica_grouping(stride=2))


def gathered_maximum(t):
    return ops.max(replicated_all_gather(t), keepdims=True)


def negated(t):
    return -t


def at(function):
    return rf"at \S*test_disagreement\.py:{function.__code__.co_firstlineno + 1}"


def test_a_replica_that_finishes_while_its_group_waits(branching):
    run = branching(total, negated)
    expected = rf"replicated_all_reduce {at(total)} was reached by replicas 0-2, but not by replica 3\s+replica 3 ran"
    with pytest.raises(RunError, match=expected):
        run(1, 1, 1, 0)
    assert run(1, 1, 1, 1) == [15] * 4
    assert run(0, 0, 0, 0) == [-1, -2, -4, -8]


def test_replicas_at_different_collectives_that_move_as_many_bytes(branching):
    run = branching(total, gathered_maximum)
    with pytest.raises(RunError) as raised:
        run(1, 0, 1, 0)
    raised.match(rf"replicated_all_reduce {at(total)} was reached by replicas 0, 2, but not by replicas 1, 3")
    raised.match(rf"replicated_all_gather {at(gathered_maximum)} was reached by replicas 1, 3")
    assert run(0, 0, 0, 0) == [8] * 4


def test_a_skipped_collective_is_not_paired_with_a_later_one(branching):
    with pytest.raises(RunError, match="disagree"):
        branching(total, negated, after=total)(0, 1, 1, 1)


def test_only_the_members_of_a_group_must_agree(branching):
    run = branching(pair_total, negated, after=total)
    assert run(1, 0, 1, 0) == [5 - 2 + 5 - 8] * 4
    with pytest.raises(RunError, match=rf"{at(pair_total)} was reached by replica 1, but not by replica 3\n"):
        run(1, 1, 1, 0)


def test_branches_meet_in_a_graph_that_both_call(branching):
    graphs = {}

    def shared(t):
        if not graphs:
            graphs["shared"] = popxl.gcg().ir.create_graph(lambda t: (total(t), -t), t)
        return ops.call(graphs["shared"], t)

    # One branch has no use for the sum, but inlining must not take its replicas out of the collective.
    assert branching(lambda t: shared(t)[0], lambda t: shared(t)[1])(1, 0, 0, 1) == [15, -2, -4, 15]


def test_a_print_does_not_hide_or_cause_a_disagreement(branching, capfd):
    run = branching(lambda t: ops.print_tensor(t, "taken"), negated, after=total)
    assert run(0, 1, 0, 0) == [-11] * 4
    with pytest.raises(RunError, match="disagree"):
        branching(total, lambda t: ops.print_tensor(t, "taken"))(1, 1, 0, 1)
    assert capfd.readouterr().err.count("taken") == 2
