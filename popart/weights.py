"""The host copy of a session's weights and of its optimiser's state."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import popxl
from popart import model_files
from popart.arrays import check_size, readable, writable
from popxl.errors import RunError
from popxl.extending import gather_replicas, peek_variables, release_pages, spilled
from popxl.importers.onnx import OnnxModel, element_types, stored_type
from popxl.tensor import Variable
from popxl.utils import Array


def _initial(variable: Variable) -> Array:
    return spilled(variable.host_copy.array)


def _has_replica_rows(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.ir.replication_factor > 1


class HostWeights:
    """A value for each variable and group of replicas, by id. A change is made whole or not at all."""

    def __init__(self, model: OnnxModel, variables: Mapping[str, Variable]) -> None:
        self._model, self._variables = model, variables
        self._arrays = {
            name: self._from_model(name, model) if name in model.initializers else _initial(variable)
            for name, variable in variables.items()
        }
        self._replica_rows: dict[
            str, Array
        ] = {}  # as fetched, for the weights whose reads give every replica

    def send(self, session: popxl.Session) -> None:
        """Overwrite the device's values."""
        data = {variable: self._arrays[name] for name, variable in self._variables.items()}
        for name, variable in self._variables.items():
            if _has_replica_rows(variable):
                data[variable] = self._retrieved(name)[session.ir.instance_replicas].reshape(
                    variable.shape_retrieved
                )
        session.write_variables_data(data, by_replica=True)

    def fetch(self, session: popxl.Session) -> None:
        """Take the device's values. A group's is that of its lowest replica."""
        data = peek_variables(session, self._variables.values())
        everyones = gather_replicas(self._variables.values())
        arrays, rows = {}, {}
        for name, variable in self._variables.items():
            arrays[name] = spilled(everyones.get(variable, data[variable]))
            if _has_replica_rows(variable):
                lowest = [group[0] for group in variable.replica_grouping.groups]
                rows[name], arrays[name] = arrays[name], arrays[name][lowest].reshape(variable.shape_on_host)
        self._arrays, self._replica_rows = arrays, rows

    def read(self, arrays: Mapping[str, Any]) -> None:
        """Fill the arrays of those ids that are weights."""
        pairs = []
        for name, array in arrays.items():
            if name in self._arrays or name in self._model.initializers:
                subject = f"the weight {name!r}"
                value = self._retrieved(name) if name in self._arrays else self._stored(name)
                writable(subject, array, value.dtype, self._saved_dtype(name))
                check_size(subject, array, value.shape)
                pairs.append((array, value))
        for array, value in pairs:
            array[...] = value.reshape(array.shape)
            release_pages(value)

    def write(self, arrays: Mapping[str, Any]) -> None:
        """Take the arrays of those ids that are weights."""
        self._check_any_known(arrays)
        new = {}
        for name, value in arrays.items():
            if name in self._arrays:
                subject, old = f"the weight {name!r}", self._arrays[name]
                array = readable(subject, value, old.dtype, self._saved_dtype(name))
                check_size(subject, array, old.shape)
                new[name] = spilled(array).reshape(old.shape)
            elif name in self._model.initializers:
                self._check_unchanged(name, value)
        self._update(new)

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
        self._update(new)

    def restore(self, model: OnnxModel) -> None:
        """As `reset`, for a model that must have the same nodes."""
        if model.proto.graph.node != self._model.proto.graph.node:
            raise RunError("the file was exported from another model")
        self.reset(model, ignore_unknown=False)

    def model(self) -> onnx.ModelProto:
        """The model with these values. The optimiser's state becomes initializers too."""
        proto = model_files.copied(self._model.proto)
        graph, values = proto.graph, self._arrays
        dense = {tensor.name: tensor for tensor in graph.initializer}
        for index in reversed(range(len(graph.sparse_initializer))):
            if graph.sparse_initializer[index].values.name in values:
                del graph.sparse_initializer[index]
        for name, value in self._model.apart.items():
            if name not in values:
                dense[name].raw_data = numpy_helper.from_array(value).raw_data
                release_pages(value)
        for name, value in values.items():
            array = value.astype(self._saved_dtype(name), copy=False)
            initializer = dense[name] if name in dense else graph.initializer.add()
            initializer.CopyFrom(numpy_helper.from_array(array, name))
            release_pages(value)
            if name not in self._model.initializers:
                graph.input.append(model_files.value_info(name, array))
        return proto

    def _update(self, new: Mapping[str, Array]) -> None:
        self._arrays.update(new)
        self._replica_rows = {name: rows for name, rows in self._replica_rows.items() if name not in new}

    def _retrieved(self, name: str) -> Array:
        variable = self._variables[name]
        if name in self._replica_rows or not _has_replica_rows(variable):
            return self._replica_rows.get(name, self._arrays[name])
        grouping = variable.replica_grouping
        return self._arrays[name].reshape(grouping.num_groups, *variable.shape)[list(grouping.assignment)]

    def _stored(self, name: str) -> Array:
        return self._model.read(self._model.initializers[name])

    def _saved_dtype(self, name: str) -> np.dtype[Any]:
        stored = self._model.initializers.get(name)
        return self._arrays[name].dtype if stored is None else element_types.numpy_type(stored_type(stored))

    def _from_model(self, name: str, model: OnnxModel) -> Array:
        variable, array = self._variables[name], model.read(model.initializers[name])
        is_float = element_types.holder(array.dtype).kind == "f"
        shape = variable.shape_on_host
        has_shape = array.shape == shape or array.size == math.prod(shape) == 1
        if not has_shape or is_float != variable.dtype.is_floating_point:
            raise RunError(
                f"{name!r} is {variable.dtype.name}{list(shape)} in the session, but {array.dtype}"
                f"{list(array.shape)} in the model"
            )
        return element_types.narrowed(array, variable.dtype).reshape(shape)

    def _check_any_known(self, names: Collection[str]) -> None:
        if names and not any(name in self._arrays or name in self._model.initializers for name in names):
            raise RunError(
                f"none of the ids is a weight of the session, so nothing was loaded. They begin {list(names)[:3]}, "
                f"and the session's {list(self._arrays)[:3]}"
            )

    def _check_unchanged(self, name: str, value: Any) -> None:
        if not np.array_equal(np.ravel(value), self._stored(name).ravel()):
            raise RunError(
                f"{name!r} decides a shape or is a constant weight, so it is compiled in and cannot be changed"
            )
