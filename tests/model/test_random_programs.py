"""The parts of a profile agree with each other on random programs, scattered over IPUs and tile sets."""

import random

import pytest

import popxl
from popxl._ir.context import Placement
from tests.model.programs import checked
from tests.property.builder import Built
from tests.property.compare import Case

TINY = popxl.Chip(tiles=64, tile_bytes=64)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_has_a_consistent_profile(seed):
    ir, rng = Built(Case(seed).program).ir, random.Random(seed)
    whole = checked(popxl.estimate(ir))
    assert whole.ipus[0].fits and whole.ipus[0].idle_cycles == 0
    assert whole.fits == (whole.missing_dtypes != ("float64",))
    ir.options.numIOTiles = 32 * (seed % 2)
    for graph in ir.graphs:
        for op in graph.ops:
            op.placement = Placement(rng.randrange(3), rng.choice(["compute", "compute", "io"]))
    scattered = checked(popxl.estimate(ir, TINY))
    assert scattered.fits == all(finding.topic not in ("memory", "dtype") for finding in scattered.findings)
