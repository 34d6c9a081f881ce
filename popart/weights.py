"""The host copy of a session's weights and of its optimiser's state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import popxl
from popart import model_files
from popart.arrays import check_size, readable, writable
from popxl.errors import RunError
from popxl.importers.onnx import OnnxModel, element_types, stored_type
from popxl.tensor import Variable
from popxl.utils import Array


class HostWeights:
    """A value for each variable, by id. A change is made whole or not at all."""

    def __init__(self, model: OnnxModel, variables: Mapping[str, Variable]) -> None:
        self._model, self._variables = model, variables
        self._arrays = {
            name: self._from_model(name, model)
            if name in model.initializers
            else np.zeros(variable.shape, variable.dtype.as_numpy())
            for name, variable in variables.items()
        }

    def send(self, session: popxl.Session) -> None:
        """Overwrite the device's values."""
        session.write_variables_data({self._variables[name]: array for name, array in self._arrays.items()})

    def fetch(self, session: popxl.Session) -> None:
        """Take the device's values."""
        self._arrays = {name: np.array(array) for name, array in self._on_device(session).items()}

    def read(self, arrays: Mapping[str, Any]) -> None:
        """Fill the arrays of those ids that are weights."""
        pairs = []
        for name, array in arrays.items():
            if name in self._arrays or name in self._model.initializers:
                subject = f"the weight {name!r}"
                value = self._arrays[name] if name in self._arrays else self._stored(name)
                writable(subject, array, value.dtype, self._saved_dtype(name))
                check_size(subject, array, value.shape)
                pairs.append((array, value))
        for array, value in pairs:
            array[...] = value.reshape(array.shape)

    def write(self, arrays: Mapping[str, Any]) -> None:
        """Take the arrays of those ids that are weights."""
        self._check_any_known(arrays)
        new = {}
        for name, value in arrays.items():
            if name in self._arrays:
                subject, old = f"the weight {name!r}", self._arrays[name]
                array = readable(subject, value, old.dtype, self._saved_dtype(name))
                check_size(subject, array, old.shape)
                new[name] = np.array(array).reshape(old.shape)
            elif name in self._model.initializers:
                self._check_unchanged(name, value)
        self._arrays.update(new)

    def reset(self, model: OnnxModel, ignore_unknown: bool) -> None:
        """Take a model's initializers."""
        new = {}
        for name, stored in model.initializers.items():
            if name in self._arrays:
                new[name] = self._from_model(name, model)
            elif name in self._model.initializers:
                self._check_unchanged(name, model.read(stored))
            elif not ignore_unknown:
                raise RunError(
                    f"the model has the weight {name!r}, which the session lacks. To skip such weights, pass "
                    "ignoreWeightsInModelWithoutCorrespondingHostWeight=True"
                )
        self._check_any_known(model.initializers)
        self._arrays.update(new)

    def model_from(self, session: popxl.Session) -> onnx.ModelProto:
        """The model with the device's values. The optimiser's state becomes initializers too."""
        proto = model_files.self_contained(self._model)
        graph, values = proto.graph, self._on_device(session)
        dense = {tensor.name: tensor for tensor in graph.initializer}
        for index in reversed(range(len(graph.sparse_initializer))):
            if graph.sparse_initializer[index].values.name in values:
                del graph.sparse_initializer[index]
        for name, value in values.items():
            array = value.astype(self._saved_dtype(name), copy=False)
            initializer = dense[name] if name in dense else graph.initializer.add()
            initializer.CopyFrom(numpy_helper.from_array(array, name))
            if name not in self._model.initializers:
                graph.input.append(model_files.value_info(name, array))
        return proto

    def _on_device(self, session: popxl.Session) -> dict[str, Array]:
        data = session.get_tensors_data(self._variables.values())
        return {name: data[variable] for name, variable in self._variables.items()}

    def _stored(self, name: str) -> Array:
        return self._model.read(self._model.initializers[name])

    def _saved_dtype(self, name: str) -> np.dtype[Any]:
        stored = self._model.initializers.get(name)
        return self._arrays[name].dtype if stored is None else element_types.numpy_type(stored_type(stored))

    def _from_model(self, name: str, model: OnnxModel) -> Array:
        variable, array = self._variables[name], model.read(model.initializers[name])
        is_float = element_types.holder(array.dtype).kind == "f"
        has_shape = array.shape == variable.shape or array.size == variable.nelms == 1
        if not has_shape or is_float != variable.dtype.is_floating_point:
            raise RunError(
                f"{name!r} is {variable.spec} in the session, but {array.dtype}{list(array.shape)} in the model"
            )
        return element_types.narrowed(array, variable.dtype).reshape(variable.shape)

    def _check_any_known(self, names: Collection[str]) -> None:
        if names and not any(name in self._arrays or name in self._model.initializers for name in names):
            raise RunError(
                f"none of the ids is a weight of the session, so nothing was loaded. They begin {list(names)[:3]}, "
                f"and the session's {list(self._arrays)[:3]}"
            )

    def _check_unchanged(self, name: str, value: Any) -> None:
        if not np.array_equal(np.ravel(value), self._stored(name).ravel()):
            raise RunError(f"{name!r} decides a shape, so it is compiled in and cannot be changed")
