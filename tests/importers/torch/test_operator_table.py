"""A seeded slice of PyTorch's operator table. `make test-torch-ops` runs it all."""

import importlib
import random

import pytest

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


@pytest.fixture
def table():
    """It takes seconds to import, which only the worker that runs these tests need spend."""
    return importlib.import_module("tests.importers.torch.operator_table")


@pytest.mark.parametrize("name", GUARDED)
def test_operators_with_guards_are_right(table, name):
    assert {verdict for _, verdict, _ in table.check_operator(name, limit=12)} == {"right"}


@pytest.mark.slow
def test_no_operator_of_a_slice_is_wrong(table):
    names = random.Random(0).sample(sorted(table.OPERATORS), 20)
    found = [(name, *outcome) for name in names for outcome in table.check_operator(name, limit=3)]
    assert not [outcome for outcome in found if outcome[2] == "wrong"]
    assert sum(outcome[2] == "right" for outcome in found) > len(found) / 2
