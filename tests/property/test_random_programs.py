"""Random programs give what a plain NumPy run in creation order gives. `make fuzz` tries many more."""

import functools

import numpy as np
import pytest

import popxl
from popxl.backends import CpuBackend
from popxl.compiler.program import functions_under
from popxl.compiler.remote_memory import LOAD_ENTRY, OWN_ENTRY
from tests.property.builder import Built
from tests.property.compare import CONFIGURATIONS, NUMERICS, Case
from tests.property.formulas import FORMULAS, VIEWS
from tests.property.model import EXACT_BELOW

SEEDS = range(80)
CASES = [*((seed, None) for seed in SEEDS), *((seed, "bfloat16") for seed in range(80, 104))]

# For each optimisation that needs a pattern, a seed of a program that has it.
PATTERNS = {
    "loop_rows": 6,
    "pack_once": 6,
    "narrow_broadcasts": 3,
    "attention": 6,
    "recompute": 4,
    "gather_products": 2,
}

HARD_CASES = {
    "write through a view that strides cannot express",
    "write to a view that repeats an element",
    "write to a constant",
    "write to an empty view",
    "write that overlaps its source",
    "write to a by-value input",
    "write to a by-reference input",
    "set_parent_input_modified",
    "overlapping arguments",
    "output that aliases an input",
    "nested graphs",
    *(f"repeat {count} times" for count in range(4)),
    "swapped carries",
    "by-reference carried input",
    "by-reference implicit input",
    "by-reference input of a branch",
    "empty tensor",
    "positions",
    "replicas that take different branches",
    "collective over part of the replicas",
    *("all_reduce", "all_reduce_", "reduce_scatter", "all_gather"),
    *("remote_store", "remote_load", "remote_load_", "remote offset read at run time"),
}

case_of = functools.cache(functools.partial(Case, remote_variables=True))


@pytest.mark.parametrize(("seed", "dtype"), CASES)
def test_program_agrees_with_numpy(seed, dtype):
    """Every program runs fully optimised, and the other configurations take turns."""
    usual, *others = CONFIGURATIONS
    case_of(seed, dtype).check({name: CONFIGURATIONS[name] for name in (usual, *others[seed % 4 :: 4])})


def optimised_instructions(case, **settings):
    options = popxl.CompilationOptions(backend=CpuBackend(), **settings)
    entry = options.backend.optimise(popxl.compiler.compile(Built(case.program).ir, options), options)
    return [instruction for function in functions_under(entry) for instruction in function.body]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_program_with_patterns_agrees_with_an_optimisation_that_changes_it_on_and_off(name):
    case = case_of(PATTERNS[name], patterns=True)
    on, off = (
        [
            (i.kind, i.modes, i.operands[-1:] and i.operands[-1].size, i.attributes.get("program"))
            for i in body
        ]
        for body in (optimised_instructions(case), optimised_instructions(case, disabled=name))
    )
    assert on != off
    case.check({each: CONFIGURATIONS[each] for each in ("everything on", f"no {name}")})


@pytest.mark.parametrize("seed", range(104, 128))
def test_no_optimisation_changes_the_chips_arithmetic(seed):
    """Every switch meets every setting."""
    chosen = {name: CONFIGURATIONS[name] for name in list(CONFIGURATIONS)[1 + seed // 4 % 6 :: 6]}
    case_of(seed, "float16").check_numerics(chosen, NUMERICS[seed % 4])


def test_the_programs_round_differently_under_another_seed():
    cases, reseeded = (
        [case_of(seed, "float16") for seed in range(104, 112)],
        NUMERICS[0] | {"stochasticRoundingSeed": 1},
    )
    pairs = [(case.inexact_results({}, NUMERICS[0]), case.inexact_results({}, reseeded)) for case in cases]
    assert sum(not np.array_equal(*pair, equal_nan=True) for pair in pairs) >= 4


def test_the_programs_hold_every_hard_case_and_op():
    seen = set().union(*(case_of(*case).model.seen for case in CASES))
    seen.update(*(case_of(seed, patterns=True).model.seen for seed in PATTERNS.values()))
    assert HARD_CASES - seen == set()
    assert {*VIEWS, *(f"{name}_" for name in VIEWS)} - seen == set()
    assert set(FORMULAS) - {name.removesuffix("_") for name in seen} == set()
    assert {case_of(*case).program.dtype for case in CASES} == set(EXACT_BELOW)


@pytest.mark.parametrize("cases", [CASES[:20], CASES[-24:]], ids=["any dtype", "bfloat16"])
def test_the_programs_reach_fusion_and_epilogues(cases):
    steps = {}
    for case in cases:
        for instruction in optimised_instructions(case_of(*case)):
            if fused := instruction.attributes.get("program"):
                name = instruction.kind.name
                steps[name] = max(steps.get(name, 0), len(fused.steps))
    assert steps["map"] > 2
    assert steps["matmul+map"] > 1


def test_the_programs_borrow_remote_entries_and_store_over_them():
    options, kinds = popxl.CompilationOptions(backend=CpuBackend()), set()
    for case in (case_of(*case) for case in CASES[:12]):
        program = popxl.compiler.compile(case.built({}).ir, options)
        kinds.update(instruction.kind for function in program.functions for instruction in function.body)
    assert {LOAD_ENTRY, OWN_ENTRY} <= kinds


def test_a_wrong_result_is_noticed():
    case = Case(0)
    value = next(value for value, data in case.runs[-1].variables.items() if data.size)
    case.runs[-1].variables[value] += 1
    with pytest.raises(AssertionError, match=f"the variable {value}"):
        case.check()
