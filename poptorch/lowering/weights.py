"""A module's parameters and buffers as a step's variables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

import popxl
from poptorch._logging import logger
from poptorch.enums import CommGroupType, VariableRetrievalMode
from poptorch.errors import Error
from poptorch.lowering.batching import as_tensor, converted
from poptorch.options import Options
from popxl import ReplicaGrouping, Tensor, editing, ops
from popxl.extending import plain_array, reachable
from popxl.importers import ImportedModel
from popxl.tensor import Variable
from popxl.utils import Array
from popxl_addons.trainer import MicroBatch

Grouping = tuple[CommGroupType, int, VariableRetrievalMode]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _replica_grouping(ir: popxl.Ir, name: str, kind: CommGroupType, size: int) -> ReplicaGrouping:
    replicas = ir.replication_factor
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"the group size of {name}, {size}, must divide the number of replicas, {replicas}")
    return ir.replica_grouping(replicas // size if kind == CommGroupType.Orthogonal and size > 1 else 1, size)


def _is_statistic(name: str, value: Tensor) -> bool:
    """Whether a buffer's next value is a running statistic of a batch norm."""

    def sources(t: Tensor) -> Iterable[Tensor]:
        return t.producer.inputs if t.producer and t.producer.family is not editing.Family.NORM else ()

    return name.endswith(_STATISTICS) or any(
        t.producer and t.producer.is_a(ops.batch_norm_training) and t is not t.producer.outputs[0]
        for t in reachable([value], sources)
    )


class Weights:
    """Reads no data until the weights are sent.

    Attributes:
        tensors: The module's own, by name. One that is tied has its first name.
        variables: Their variables, once they are declared.
    """

    def __init__(self, module: torch.nn.Module, ir: popxl.Ir, groupings: Mapping[str, Grouping]) -> None:
        self._module, self._ir = module, ir
        self.tensors: dict[str, torch.Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
        self.variables: dict[str, Variable] = {}
        self._groups: dict[str, ReplicaGrouping] = {}
        self._read_by_replica: set[str] = set()
        for given, (kind, size, retrieval) in groupings.items():
            name = self.own_name(given)
            if name is None or not self.tensors[name].ndim:
                raise Error(
                    f"{given} needs an axis of replica groups, so it must be a parameter and no scalar"
                )
            self._groups[name] = _replica_grouping(ir, name, kind, size)
            allowed = [self._groups[name].num_groups]
            if retrieval == VariableRetrievalMode.AllReplicas:
                self._read_by_replica.add(name)
                allowed.append(ir.instance_replication_factor)  # as an earlier program has left it
            if len(self.tensors[name]) not in allowed:
                raise Error(
                    f"{name} has {allowed[0]} replica groups, so that must be the length of its axis 0, but its "
                    f"shape is {tuple(self.tensors[name].shape)}"
                )

    def own_name(self, path: str) -> str | None:
        """The name here of the weight at any of its paths."""
        module = self._module
        paths = dict(
            [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        )
        return next((name for name, t in self.tensors.items() if t is paths.get(path)), None)

    def buffers(self, paths: Iterable[str]) -> list[str]:
        """The names here of these buffers."""
        known = dict(self._module.named_buffers(remove_duplicate=False))
        if unknown := [path for path in paths if path not in known]:
            raise Error(f"updatableNamedBuffers names {unknown[0]!r}, which is not a buffer of the model")
        return [name for name, t in self.tensors.items() if any(known[path] is t for path in paths)]

    @contextmanager
    def as_on_one_replica(self) -> Iterator[None]:
        """Hide the axis of replica groups from `forward`."""
        whole = {name: self.tensors[name].data for name in self._groups}
        try:
            for name, data in whole.items():
                self.tensors[name].data = data[0]
            yield
        finally:
            for name, data in whole.items():
                self.tensors[name].data = data

    def declare(self, model: ImportedModel) -> dict[str, Variable]:
        """Make a variable for each of a model's weights."""
        with self._ir.main_graph:
            for name, t in model.weight_inputs.items():
                if t is model.seed_input:
                    continue
                group = self._groups.get(name)
                shape = (group.num_groups, *t.shape) if group and group.num_groups > 1 else t.shape
                self.variables[name] = popxl.variable(
                    popxl.DeferredData(shape, t.dtype, partial(self._first_value, name)),
                    name=name,
                    replica_grouping=group,
                    retrieval_mode="all_replicas" if name in self._read_by_replica else None,
                )
        return dict(self.variables)

    def check_writes(self, batch: MicroBatch, options: Options) -> None:
        """Replicas that share their buffers cannot write them."""
        if self._ir.replication_factor == 1 or not options.broadcast_buffers:
            return
        for name, value in batch.updates.items():
            if not isinstance(self.tensors[name], torch.nn.Parameter) and not _is_statistic(name, value):
                raise Error(
                    f"forward writes the buffer {name}, but the replicas share their buffers. Give each its own "
                    "with broadcastBuffers(False)",
                    value.producer and value.producer.source,
                )

    def warn_of_shared_memory(self, changing: Iterable[str]) -> None:
        """Two tensors over one memory are two variables, and the host can keep only one's changes."""
        first: dict[int, str] = {}
        for name in changing:
            t = self.tensors[name]
            if not t.is_meta and t.numel() and (other := first.setdefault(t.data_ptr(), name)) != name:
                logger.warning(
                    f"{other} and {name} share their memory, but change separately on the device, and the module gets "
                    "only one's values. To tie them, make them one Parameter"
                )

    def read(self, session: popxl.Session, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Views of the session's host copies, which are brought up to date."""
        chosen = {name: self.variables[name] for name in names}
        found, values = session.get_tensors_data(chosen.values()), {}
        for name, variable in chosen.items():
            lacks_axis = name in self._groups and found[variable].shape == variable.shape
            values[name] = as_tensor(found[variable][None] if lacks_axis else found[variable])
        return values

    def write(self, session: popxl.Session, values: Mapping[str, torch.Tensor]) -> None:
        """Set these weights in a session."""
        data = {self.variables[name]: self._array(name, t) for name, t in values.items()}
        session.write_variables_data(data, by_replica=True)

    def _array(self, name: str, t: torch.Tensor) -> Array:
        if t.is_meta:
            raise Error(f"{name} is on the meta device, so it has no values to send")
        variable, array = self.variables[name], plain_array(t.detach())
        if array.dtype != (dtype := np.dtype(variable.dtype.as_numpy())):
            array = converted(array, dtype, name)
        if name in self._groups and array.shape == (1, *variable.shape):
            array = array[0, ...]
        if array.shape not in (variable.shape_on_host, variable.shape_retrieved):
            raise Error(
                f"{name} was compiled with the shape {variable.shape_on_host}, but now has {array.shape}"
            )
        return array

    def _first_value(self, name: str) -> Array:
        variable, array = self.variables[name], self._array(name, self.tensors[name])
        if array.shape == variable.shape_on_host:
            return array
        own, rows = self._ir.instance_replicas, array.reshape(-1, *variable.shape)
        firsts = [next((own.index(r) for r in group if r in own), 0) for group in self._groups[name].groups]
        return rows[firsts].reshape(variable.shape_on_host)
