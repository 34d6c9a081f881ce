"""Every row of the op table that the back end accepts gives what the CPU engine gives, in each of its dtypes.

Compiling C++ is slow, so many rows share one program, and only a slice of their trials runs. POPXL_TEST_ALL_FORMS=1
runs all, and adds the gradients in the other dtypes, strided operands and the in-place forms.
"""

import itertools
import os
import re
import warnings
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import PoplarBackend
from popxl.backends.poplar.support import REFUSALS
from popxl.dtype_sets import numeric_dtype
from popxl.errors import UnsupportedOpError
from tests.backends.poplar.conftest import ON_IPUS, ONLY_COMPILES
from tests.ops import checks
from tests.ops.programs import build, gradients_of, popxl_dtype
from tests.ops.table import COMPLEX, as_list, ipu_cases

ALL_FORMS = ON_IPUS or os.environ.get("POPXL_TEST_ALL_FORMS") == "1"
BATCHES = 3
ROWS = [case for _, case in ipu_cases()]

# Apart from float64 and complex numbers, only these trials may be refused.
REFUSED = (
    r"(strided )?(sqrt-.* in u?int64|l2-.* in u?int|pow(er)?-.* in (u?int64|uint32)"
    r"|cast-\w+_to_(float64|complex)|\w*(equal|greater|less)-mixed)"
)

# Each side is within one tolerance of the true value. A chip also sums in other orders and precisions.
SLACK = 32 if ON_IPUS else 2


class Trial(NamedTuple):
    name: str
    function: object
    arrays: list
    replicas: int
    tolerance: float


def trials_of(case):
    for dtype in dict.fromkeys((*case.dtypes, *case.also)):
        if dtype in ("float64", *COMPLEX):
            continue
        arrays, function = checks.make_inputs(case, dtype), checks.form(case, case.op)
        trial = Trial(
            f"{case} in {dtype}", function, arrays, case.replicas, 0 if case.exact else case.tolerance
        )
        yield trial
        if dtype not in case.dtypes[: None if ALL_FORMS else 1]:
            continue
        if checks.gradients in checks.checks_for(case) and (
            wanted := checks.differentiable_inputs(case, arrays)
        ):
            seeds = checks.seeds_for(checks.expected_results(case, arrays, dtype), 1)
            ratio = max(
                1, *(checks.TOLERANCES[dtype] / checks.TOLERANCES[arrays[i].dtype.name] for i in wanted)
            )
            gradients = gradients_of(function, len(arrays), wanted)
            tolerance = checks.GRADIENT_SLACK * ratio * case.tolerance
            yield Trial(f"the gradient of {trial.name}", gradients, arrays + seeds, case.replicas, tolerance)
        if ALL_FORMS:
            storage = [checks.scattered(case, array) for array in arrays]
            yield trial._replace(
                name=f"strided {trial.name}", function=through_views(case, case.op), arrays=storage
            )
            if case.in_place:
                function = through_views(case, case.in_place, returns_storage=True)
                yield trial._replace(name=f"in-place {trial.name}", function=function, arrays=storage)


def sliced(case, seen):
    """A row's first trial, an op's first in float16 and its first gradient, and a quarter of the others."""
    for index, trial in enumerate(trials_of(case)):
        kind = (
            case.op,
            "float16" if trial.name.endswith(" float16") else trial.name.startswith("the gradient"),
        )
        if not index or kind not in seen or zlib.crc32(trial.name.encode()) % 4 == 0:
            yield trial
        seen.add(kind)


def through_views(case, op, returns_storage=False):
    return lambda *ts: [*case.apply(op, [checks.gathered(t) for t in ts]), *(ts if returns_storage else ())]


def combined(trials, is_strided):
    """One Ir for many trials, with its feeds and the output streams of each."""
    ir, feeds, outputs = popxl.Ir(replication=trials[0].replicas), {}, []
    ir.options.groupNormStridedChannelGrouping, ir.options.portableRandomNumbers = is_strided, True
    with ir.main_graph, popxl.in_sequence():
        for trial in trials:
            streams = [popxl.h2d_stream(a.shape[trial.replicas > 1 :], popxl_dtype(a)) for a in trial.arrays]
            feeds.update((s, a.view(s.dtype.as_numpy())) for s, a in zip(streams, trial.arrays, strict=True))
            with popxl.name_scope(trial.name):
                results = as_list(trial.function(*map(ops.host_load, streams)))
            outputs.append([popxl.d2h_stream(t.shape, t.dtype) for t in results])
            for stream, result in zip(outputs[-1], results, strict=True):
                ops.host_store(stream, result)
    return ir, feeds, outputs


def disagreements(trials, is_strided):
    ir, feeds, outputs = combined(trials, is_strided)
    if ONLY_COMPILES:
        popxl.Session(ir, "ipu_hw", check_memory=False)
        return
    results = {}
    for device in ("cpu", "ipu_hw"):
        with popxl.Session(ir, device, check_memory=False) as session:
            results[device] = {s: a.view(numeric_dtype(s.dtype)) for s, a in session.run(feeds).items()}
    for trial, streams in zip(trials, outputs, strict=True):
        found, expected = ([results[device][s] for s in streams] for device in ("ipu_hw", "cpu"))
        # Where the engine's float16 overflows to infinity, a chip gives NaN.
        found = [
            np.where(np.isnan(a) & np.isinf(b), b, a) if a.dtype == np.float16 else a
            for a, b in zip(found, expected, strict=True)
        ]
        try:
            checks.assert_results({"poplar": found}, expected, SLACK * trial.tolerance)
        except AssertionError as error:
            yield f"{trial.name}: {error}"


def is_refused(trial):
    if not re.match(REFUSED, trial.name):
        return False  # a refusal would fail its whole batch
    ir, _, _ = build(trial.function, trial.arrays, trial.replicas)
    try:
        popxl.compiler.compile(ir, popxl.CompilationOptions(backend=PoplarBackend()))
    except UnsupportedOpError as error:
        assert any(refusal.reason in str(error) for refusal in REFUSALS), error
        return True
    return False


def has_strided_groups(case):
    """Whether a row sets an option that would change the other rows of its program."""
    if case.op is not ops.group_norm:
        return False
    ir, _, _ = build(checks.form(case, case.op), checks.make_inputs(case, "float32"))
    return ir.options.groupNormStridedChannelGrouping


def check(rows):
    accepted, seen = defaultdict(list), set()
    for case in rows:
        trials = trials_of(case) if ALL_FORMS else sliced(case, seen)
        accepted[case.replicas, has_strided_groups(case)] += itertools.filterfalse(is_refused, trials)
    failures = []
    for (replicas, is_strided), trials in accepted.items():
        if ON_IPUS and replicas & (replicas - 1):
            warnings.warn(f"{len(trials)} trials are left out: no device has {replicas} IPUs", stacklevel=1)
            continue
        size = 40 if ON_IPUS else 10_000  # a chip has room for only so much code
        for start in range(0, len(trials), size):
            failures += disagreements(trials[start : start + size], is_strided)
    assert not failures, f"{len(failures)} disagree:\n" + "\n".join(failures)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_rows_on_one_replica(sdk, batch):
    rows = [case for case in ROWS if case.replicas == 1]
    check(rows[batch * len(rows) // BATCHES : (batch + 1) * len(rows) // BATCHES])


def test_rows_on_several_replicas(sdk):
    check([case for case in ROWS if case.replicas > 1])
