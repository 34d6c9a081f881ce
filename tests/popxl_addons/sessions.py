"""A tiny TaskSession for the tests of saving and loading."""

from pathlib import Path

import popxl
import popxl_addons as addons


def counting_session(arrays, **options):
    """A variable for each array. A run adds 1 to each."""
    ir = popxl.Ir()
    with ir.main_graph:
        variables = {key: popxl.variable(array, name=key) for key, array in arrays.items()}
        for variable in variables.values():
            popxl.ops.add_(variable, popxl.constant(1, variable.dtype))
    return addons.TaskSession([], [], addons.NamedTensors.from_dict(variables), ir=ir, **options)


def values_of(session):
    return {key: array.tolist() for key, array in session.get_named_tensors_data().to_dict().items()}


class Cursor:
    """A data loader that is only a position."""

    def __init__(self, position=0):
        self.position = position

    def save(self, filename):
        Path(filename).write_text(str(self.position))

    def resume(self, filename):
        self.position = int(Path(filename).read_text())
