"""Runs a generated program on the model and through a Session, and compares the two."""

import itertools
import random
from typing import NamedTuple

import numpy as np

import popxl
from popxl.backends import ReferenceBackend
from popxl.compiler import OPTIMISATIONS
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


class Case:
    """A seed's program, with what the model makes of it. Programs whose sums could round are passed over."""

    def __init__(self, seed, dtype=None):
        self.seed = seed
        for attempt in itertools.count():
            self.program = generate(f"{seed}.{attempt}", dtype)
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
        outputs = model.run(inputs, transfers)
        return Run(written, inputs, outputs, {value: model.load(t) for value, t in model.variables.items()})

    def check(self, configurations=CONFIGURATIONS):
        """Raise AssertionError, with the program, unless each named configuration agrees with the model."""
        name = "building"
        try:
            built = Built(self.program)
            for name in configurations:
                options = popxl.CompilationOptions(verify_passes=True, **configurations[name])
                with popxl.Session(built.ir, options=options, warn_unused_slots=False) as session:
                    for run in self.runs:
                        self.check_run(built, session, run)
        except Exception as error:
            raise AssertionError(f"seed {self.seed}, {name}: {error!r}\n{self.program}") from error

    def check_run(self, built, session, run):
        """Make the host's writes of one of `runs`, run the session, and compare all that it leaves."""
        for value, data in run.written.items():
            session.write_variable_data(built.variables[value], self._for_host(data, 1))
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
