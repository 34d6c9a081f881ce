"""Runs a seed's network through a Session and on PyTorch, and compares the two."""

import numpy as np

import popxl
from tests.property.compare import drawn_configuration
from tests.property.networks.builder import Built
from tests.property.networks.oracle import Oracle
from tests.property.networks.recipe import Recipe

RUNS = 3  # packed weights are kept from the second, so the host's writes before the third must drop them
TRIALS = 16
MARGIN = 3
ROUNDING = 1e-6  # of a result itself, relative to its largest element


def check(seed, configurations=None, half="float16", blocks=False):
    """Raise AssertionError, with the network, unless each named configuration agrees with PyTorch."""
    recipe, name = Recipe(seed, half, blocks), "building"
    configurations = configurations or drawn_configuration(seed)
    try:
        for name in configurations:
            built = Built(recipe)
            options = popxl.CompilationOptions(verify_passes=True, **configurations[name])
            with popxl.Session(built.ir, options=options) as session:
                for number in range(RUNS):
                    _check_run(
                        built, session, np.random.default_rng([seed, number]), writes=number == RUNS - 1
                    )
    except Exception as error:
        raise AssertionError(f"network {seed} with {half}, {name}: {error!r}\n{recipe}") from error


def _check_run(built, session, rng, writes):
    """PyTorch starts from the session's variables, so that errors do not build up from run to run."""
    recipe = built.recipe
    for w in recipe.network.weights:
        if writes and rng.random() < 0.5:
            session.write_variable_data(built.variables[w], -rng.permuted(w.data))
    for mask in recipe.network.masks if writes else ():
        session.write_variable_data(built.variables[mask], mask.data[..., ::-1].copy())
    before = {x: session.get_tensor_data(t).copy() for x, t in built.variables.items()}
    inputs = rng.standard_normal((recipe.steps, recipe.replicas, *built.source.shape), np.float32)
    single = tuple(axis for axis in (0, 1) if inputs.shape[axis] == 1)
    outputs = session.run({built.source: inputs.squeeze(single).copy()})
    actual = {name: outputs[stream].reshape(-1, *stream.shape) for name, stream in built.streams.items()}
    actual |= {x.name: session.get_tensor_data(t) for x, t in built.variables.items()}
    assert_agrees(actual, lambda trial: Oracle(recipe, trial).run(before, inputs))


def assert_agrees(actual, oracle):
    """Each result may be off by `MARGIN` times the most that any of the oracle's disturbed trials is.

    That is tight where the network is well conditioned, and wide only for the results that a near tie or a steep
    norm reaches. Trials only ever widen it, so they stop as soon as all is explained.
    """
    exact = oracle(0)
    np.testing.assert_equal(*({name: data.shape for name, data in side.items()} for side in (actual, exact)))
    errors = {name: abs(actual[name] - exact[name]).max() for name in exact}
    allowed = {name: ROUNDING * abs(exact[name]).max() for name in exact}

    def wrong():
        return [name for name in exact if not errors[name] <= allowed[name]]

    for trial in range(1, TRIALS + 1):
        if not wrong():
            return
        for name, disturbed in oracle(trial).items():
            allowed[name] = max(allowed[name], MARGIN * abs(disturbed - exact[name]).max())
    if wrong():
        raise AssertionError(", ".join(f"{x} is off by {errors[x]:.2g} > {allowed[x]:.2g}" for x in wrong()))
