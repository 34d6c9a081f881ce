"""A seeded slice of PyTorch's operator table. `make test-torch-ops` runs it all."""

import random

import pytest

from tests.importers.torch.operator_table import OPERATORS, check_operator

# Their gradients have guards, or rules for ties and bounds, that their decompositions lack.
GUARDED = [
    "clamp",
    "div.trunc_rounding",
    "logit",
    "nn.functional.binary_cross_entropy",
    "nn.functional.multi_margin_loss",
    "nn.functional.multilabel_margin_loss",
    "xlogy",
]


@pytest.mark.parametrize("name", GUARDED)
def test_operators_with_guards_are_right(name):
    assert {verdict for _, verdict, _ in check_operator(name, limit=12)} == {"right"}


def test_no_operator_of_a_slice_is_wrong():
    names = random.Random(0).sample(sorted(OPERATORS), 40)
    found = [(name, *outcome) for name in names for outcome in check_operator(name, limit=3)]
    assert not [outcome for outcome in found if outcome[2] == "wrong"]
    assert sum(outcome[2] == "right" for outcome in found) > len(found) / 2
