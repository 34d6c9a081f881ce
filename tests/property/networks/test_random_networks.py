"""Random training steps give what PyTorch gives in float64. `make fuzz` tries many more."""

import math
import re

import numpy as np
import pytest

from popxl import ops
from popxl.backends.cpu.reuse import recompute_images
from tests.property.compare import CONFIGURATIONS
from tests.property.networks import compare, layers
from tests.property.networks.oracle import Oracle
from tests.property.networks.recipe import Recipe

SEEDS = range(48)


@pytest.fixture(scope="module")
def recipes():
    return [Recipe(seed) for seed in SEEDS]


@pytest.mark.parametrize("seed", SEEDS)
def test_network_agrees_with_pytorch(seed):
    compare.check(seed)


def test_networks_with_bfloat16_layers_agree_with_pytorch(recipes):
    seeds = [seed for seed in SEEDS if any(node.half for node in recipes[seed].network.nodes)]
    assert any(recipes[seed].trained for seed in seeds)
    for seed in seeds:
        compare.check(seed, half="bfloat16")


@pytest.mark.parametrize("seed", [44, 186, 254])
def test_blocks_of_convolutions_agree_with_pytorch_with_their_images_recomputed_or_kept(seed, monkeypatch):
    added = []

    def observed(body):
        new = recompute_images(body)
        added.append(len(new) - len(body))
        return new

    monkeypatch.setattr("popxl.backends.cpu.recompute_images", observed)
    compare.check(
        seed, {name: CONFIGURATIONS[name] for name in ("everything on", "no recompute")}, blocks=True
    )
    assert max(added) > 0


def test_the_networks_hold_every_kind_of_layer_and_step(recipes):
    nodes = [node for recipe in recipes for node in recipe.network.nodes]
    assert {re.match(r"\w+", node.label)[0] for node in nodes} >= {
        *("matmul", "recurrence", "masked_softmax", "softmax", "gather", "pad", "cross_entropy"),
        *("conv", "conv_transpose", "max_pool", "average_pool", "dropout", "random_uniform", "random_normal"),
        *("layer_norm", "group_norm", "batch_norm", "batch_norm_inference", "rms_norm"),
    }
    assert any(node.half for node in nodes)
    assert any(math.prod(node.result.shape) > 50_000 for node in nodes)
    trained = [recipe for recipe in recipes if recipe.trained]
    assert {recipe.optimiser for recipe in trained} == {"sgd", "momentum", "adam"}
    assert {recipe.wrapping for recipe in trained} == {"inline", "call", "repeat"}
    assert {recipe.replicas for recipe in trained} == {1, 2}


def test_an_error_of_a_thousandth_in_one_element_of_any_result_is_noticed(recipes):
    recipe = next(
        r for r in recipes if r.shown_gradients and r.trained and not (r.network.mixed or r.network.large)
    )
    variables = {x: x.data for x in recipe.variables}
    inputs = recipe.network.normal((recipe.steps, recipe.replicas, *recipe.network.input.shape))
    trials = [Oracle(recipe, trial).run(variables, inputs) for trial in range(compare.TRIALS + 1)]
    for name, exact in trials[0].items():
        wrong = np.array(exact)
        wrong.flat[-1] += 1e-3 * max(abs(exact).max(), 1)
        with pytest.raises(AssertionError, match=f"^{name} is off"):
            compare.assert_agrees({**trials[0], name: wrong}, trials.__getitem__)


def test_a_wrong_gradient_under_a_right_value_is_noticed(recipes, monkeypatch):
    def leaky(x):
        return ops.gelu(x) + (x - ops.detach(x)) * 0.01

    seed = next(seed for seed in SEEDS if recipes[seed].trained and "= gelu(" in str(recipes[seed]))
    monkeypatch.setitem(layers.ACTIVATIONS, "gelu", (leaky, layers.ACTIVATIONS["gelu"][1]))
    with pytest.raises(AssertionError, match="is off by"):
        compare.check(seed)
