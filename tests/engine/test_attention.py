import _popxl_engine
import numpy as np
import pytest
import torch

from tests.engine.harness import run_kernel
from tests.engine.layouts import normal

SHAPE = (2, 50, 150)


def arguments(**changes):
    """Causal attention with a backward window, on operands whose axes run backwards."""
    q, k, v = (normal((2, *shape))[::-1, ::-1, ::-1] for shape in ((50, 9), (9, 150), (150, 70)))
    mask = np.where(np.tri(50, 150, 70) > np.tri(50, 150, 65), 0, -np.inf).astype(np.float32)
    placeholders = [(_popxl_engine.INDEX_SLOT, 0, "float32", SHAPE, (0, 0, 0))] * 4
    flags = {"resumes": 0, "of_gradient": [0], "transposed": [0], "gradient_bound": 1e30, "shared": [1, 0]}
    return {
        "reads": [q, k, v],
        "writes": [np.zeros((2, 70, 50), np.float32).swapaxes(1, 2)],
        "attributes": flags | changes.pop("attributes", {}),
        "map": (
            [*placeholders, np.broadcast_to(mask, SHAPE)],
            [("add", "float32", [0, 4])],
            [5, 1, 2, 3],
            [],
        ),
    } | changes


def test_values_and_kept_probabilities(isa):
    given = arguments()
    given["writes"].append(np.ones(SHAPE, np.float32))
    run_kernel("attention", **given)
    q, k, v = (a.astype(np.float64) for a in given["reads"])
    probabilities = torch.tensor(q @ k + given["map"][0][4]).softmax(-1).numpy()
    np.testing.assert_allclose(given["writes"][1], probabilities, atol=3e-6)
    np.testing.assert_allclose(given["writes"][0], probabilities @ v, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"map": None}, "expected a map"),
        ({"reads": []}, "wrong number of operands"),
        ({"reads": [normal((2, 50, 9))] * 3}, "scores' shape"),
        ({"writes": [normal((2, 50, 71))]}, "shapes do not fit"),
        ({"writes": [normal((3, 50, 70))]}, "batch axes"),
        ({"writes": [normal((2, 50, 70)), normal((2, 50, 149))]}, "kept as rows"),
        ({"attributes": {"transposed": [1]}}, "shapes do not fit"),
        ({"attributes": {"of_gradient": []}}, "wrong number of products"),
        ({"attributes": {"shared": [1]}}, "flag for each axis"),
        ({"attributes": {"resumes": 1}}, "kept as rows"),
    ],
)
def test_bad_plans_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        run_kernel("attention", **arguments(**changes))
