"""Runs a generated program on the model and through a Session, and compares the two."""

import itertools
import mmap
import random
from typing import NamedTuple

import numpy as np

import popxl
from popxl.backends import ReferenceBackend
from popxl.compiler import OPTIMISATIONS
from popxl.extending import HandedOver
from tests.property.builder import Built
from tests.property.formulas import Inexact
from tests.property.generator import generate
from tests.property.model import Model
from tests.property.programs import small_integers

RUNS = 3

CONFIGURATIONS = {
    "everything on": {},
    "everything off": {"disabled": OPTIMISATIONS},
    "reference": {"backend": ReferenceBackend()},
    **{f"no {name}": {"disabled": [name]} for name in OPTIMISATIONS},
}

_STOCHASTIC, _HALF = {"enableStochasticRounding": True}, {"partialsTypeMatMuls": "half"}
_HALF["convolutionOptions"] = {"partialsType": "half"}
NUMERICS = [
    _STOCHASTIC,
    _STOCHASTIC | _HALF | {"engineOptions": {"debug.nanOverflowMode": "false"}},
    _STOCHASTIC | {"engineOptions": {"debug.nanOverflowMode": "true"}},
    _HALF | {"engineOptions": {"debug.nanOverflowMode": "true"}},
]


def handed_over_mapping(array):
    """The values in a mapping, which a device borrows even from a remote buffer that it stores to."""
    mapped = np.frombuffer(mmap.mmap(-1, array.nbytes + 1), array.dtype, array.size).reshape(array.shape)
    mapped[...] = array
    return HandedOver(mapped)


def drawn_configuration(seed):
    """Half of the seeds keep everything on, and the others switch off a random few optimisations."""
    rng = random.Random(seed)
    disabled = [name for name in OPTIMISATIONS if seed % 2 and rng.random() < 0.3]
    return {f"no {', '.join(disabled)}" if disabled else "everything on": {"disabled": disabled}}


class Run(NamedTuple):
    written: dict  # the variables that the host sets beforehand
    inputs: dict
    outputs: dict
    variables: dict
    entries: dict  # by shape, what the host sets entry 0 of a remote buffer to beforehand


class Case:
    """A seed's program, with what the model makes of it. Programs whose sums could round are passed over.

    With `remote_variables`, entry 0 of each remote buffer holds a variable, which is mapped for odd seeds.
    `patterns` is the generator's.
    """

    def __init__(self, seed, dtype=None, remote_variables=False, patterns=False):
        self.seed, self.has_remote_variables = seed, remote_variables
        for attempt in itertools.count():
            self.program = generate(f"{seed}.{attempt}", dtype, patterns)
            self.model = Model(self.program)
            try:
                self.runs = [self._model_run(number) for number in range(RUNS)]
                return
            except Inexact:
                continue

    def _model_run(self, number):
        model, transfers = self.model, self.program.main.cost
        rng = np.random.default_rng([self.seed, number])
        chosen = [value for value in model.variables if number == 0 or rng.random() < 0.4]
        written = {value: small_integers(rng, model.per_replica(value.shape)) for value in chosen}
        for value, data in written.items():
            model.store(model.variables[value], data)
        inputs = {
            shape: small_integers(rng, (transfers, *model.per_replica(shape)))
            for shape in self.program.shapes_of("host_load")
        }
        shapes = [
            s for s in model.remote if self.has_remote_variables and (number == 0 or rng.random() < 0.4)
        ]
        entries = {shape: small_integers(rng, model.per_replica(shape)) for shape in shapes}
        for shape, data in entries.items():
            model.remote[shape][:, 0] = data
        outputs = model.run(inputs, transfers)
        variables = {value: model.load(t) for value, t in model.variables.items()}
        return Run(written, inputs, outputs, variables, entries)

    def _entry_data(self, data):
        return (handed_over_mapping if self.seed % 2 else np.asarray)(self._for_host(data, 1))

    def built(self, numerics):
        built = Built(self.program)
        for name, value in numerics.items():
            setattr(built.ir.options, name, value)
        with built.ir.main_graph:
            apart = {"replica_grouping": built.ir.replica_grouping(group_size=1), "dtype": built.dtype}
            built.entries = {
                shape: popxl.remote_variable(self._entry_data(0 * data), built.remote[shape], 0, **apart)
                for shape, data in self.runs[0].entries.items()
            }
        return built

    def check(self, configurations=CONFIGURATIONS, numerics={}):  # noqa: B006
        """Raise AssertionError, with the program, unless each named configuration agrees with the model."""
        name = "building"
        try:
            built = self.built(numerics)
            for name in configurations:
                options = popxl.CompilationOptions(verify_passes=True, **configurations[name])
                with popxl.Session(built.ir, options=options, warn_unused_slots=False) as session:
                    for run in self.runs:
                        self.check_run(built, session, run)
        except Exception as error:
            raise AssertionError(f"seed {self.seed}, {name}: {error!r}\n{self.program}") from error

    def inexact_results(self, configuration, numerics):
        """All that the runs leave when the host's data is scaled, so that sums round and some overflow."""
        built, rng, results = self.built(numerics), np.random.default_rng(self.seed), []

        def scaled(data, leading):
            return self._for_host(data * rng.choice([0.3337, 0.01234, 5.1, 700.3], data.shape), leading)

        options = popxl.CompilationOptions(verify_passes=True, **configuration)
        with popxl.Session(built.ir, options=options, warn_unused_slots=False) as session:
            for run in self.runs:
                session.write_variables_data(
                    {built.variables[v]: scaled(x, 1) for v, x in run.written.items()}
                )
                inputs = {built.inputs[shape]: scaled(data, 2) for shape, data in run.inputs.items()}
                results += session.run(
                    {stream: inputs[stream] for stream in session.expected_inputs()}
                ).values()
                results += [session.get_tensor_data(v).copy() for v in built.variables.values()]
        return np.concatenate([result.ravel() for result in results])

    def check_numerics(self, configurations, numerics):
        """Whole numbers stay exact under any rounding, and no optimisation changes how other numbers round."""
        self.check(configurations, numerics)
        expected = self.inexact_results({}, numerics)
        for name, configuration in configurations.items():
            if "disabled" in configuration:
                actual = self.inexact_results(configuration, numerics)
                differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
                # A long float32 sum may be added in another order, which now and then tips a rounding.
                assert differs.sum() <= differs.size // 1000, (
                    f"seed {self.seed}, {name}, {numerics}\n{self.program}"
                )

    def check_run(self, built, session, run):
        """Make the host's writes of one of `runs`, run the session, and compare all that it leaves."""
        for value, data in run.written.items():
            session.write_variable_data(built.variables[value], self._for_host(data, 1))
        for shape, data in run.entries.items():
            session.write_variable_data(built.entries[shape], self._entry_data(data))
        shapes = {stream: shape for shape, stream in (*built.inputs.items(), *built.outputs.items())}
        inputs = {
            stream: self._for_host(run.inputs[shapes[stream]], 2) for stream in session.expected_inputs()
        }
        outputs = {shapes[stream]: data for stream, data in session.run(inputs).items()}
        for shape in outputs.keys() | run.outputs.keys():
            expected = self._for_host(run.outputs[shape], 2) if shape in run.outputs else 0
            np.testing.assert_array_equal(outputs[shape], expected, f"the stores of shape {shape}")
        for value, expected in run.variables.items():
            actual = session.get_tensor_data(built.variables[value])
            np.testing.assert_array_equal(actual, self._for_host(expected, 1), f"the variable {value}")

    def _for_host(self, data, leading):
        """A Session's arrays lack those of the leading axes that have size 1."""
        single = tuple(axis for axis in range(leading) if data.shape[axis] == 1)
        return data.squeeze(single).astype(self.program.dtype)
