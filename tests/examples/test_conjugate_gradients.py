import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from examples import conjugate_gradients


def test_it_solves_as_scipy_does_and_prices_the_trips_that_it_made():
    side, trips = 12, []
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(side, side))
    matrix, b = scipy.sparse.kronsum(line, line).tocsc(), np.random.default_rng(1).normal(size=side * side)
    scipy.sparse.linalg.cg(matrix, b, rtol=1e-5, callback=trips.append)
    solution = conjugate_gradients.solve(conjugate_gradients.poisson(side), b)
    np.testing.assert_allclose(solution.x, scipy.sparse.linalg.spsolve(matrix, b), atol=2e-4)
    assert solution.residual <= 1e-5
    assert abs(solution.trips - len(trips)) <= 1
    assert [(loop.trips, loop.basis) for loop in solution.profile.loops] == [(solution.trips, "run")]
    executions = {share.name: share.executions for share in solution.profile.by_op}
    assert executions["replicated_permute"] == 2 * solution.trips
    assert "replicated_all_gather" not in executions
    with pytest.raises(ValueError, match="do not split"):
        conjugate_gradients.solve(conjugate_gradients.poisson(3), np.ones(9))


def test_main(capsys):
    conjugate_gradients.main()
    assert "the last run" in capsys.readouterr().out
