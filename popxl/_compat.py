"""The private names of Graphcore's PopXL that existing programs touch. Importing this module installs them.

Nothing else in popxl uses or defines them.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from popxl import utils
from popxl._base.log import logger
from popxl._base.source import names_user_line, user_line
from popxl._ir.context import Context, get_current_graph
from popxl._ir.graph import Graph
from popxl._ir.ir import Ir
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.session_options import SessionOptions
from popxl._ir.tensor.base import Tensor
from popxl._ir.tensor.variables import Variable
from popxl.editing.stand_ins import StandIn
from popxl.editing.stand_ins.bindings import BindingFinder
from popxl.session import Session
from popxl.session.devices import DeviceInfo, ipu_count, resolve_device
from popxl.session.host_io import check_streams
from popxl.session.session import connection_of, host_io_of
from popxl.session.writes import checked_data, overwrite_host_copies


def refuse(name: str) -> NoReturn:
    """Raise the AttributeError for a name that reaches into PopART's C++."""
    raise AttributeError(
        f"{name} reaches into PopART's C++ IR, which this implementation does not have, so it is out of scope. "
        f"Use popxl.custom_op or popxl.stand_in for ops, and popxl.editing for graph surgery\n  at {user_line()}"
    )


class _OutOfScope:
    """An attribute that explains its own absence."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        refuse(f"{owner.__name__}.{self._name}")


class _Facade:
    """Stands for a C++ object, of which only a few members exist."""

    _stands_for: str

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"{self._stands_for}.{name}")


class _IrFacade(_Facade):
    _stands_for = "_pb_ir"

    def __init__(self, ir: Ir) -> None:
        self._ir = ir

    def getSessionOptions(self) -> SessionOptions:
        return self._ir.options

    def updateVertices(self) -> None:
        """There is nothing to bring up to date."""

    def logIr(self) -> None:
        for graph in self._ir.graphs:
            logger.debug("%s", graph)


class _TensorFacade(_Facade):
    _stands_for = "_pb_tensor"

    def __init__(self, t: Tensor) -> None:
        self.tensor, self.id = t, t.id
        self.info = SimpleNamespace(shape=lambda: list(t.shape), data_type_lcase=lambda: t.dtype.name)


class _GraphFacade(_Facade):
    _stands_for = "_pb_graph"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class _OpSettings(_Facade):
    """Empty, since an op takes its IPU, tile set and scopes from the open blocks."""

    _stands_for = "_get_op_settings()"


class _OpFacade(_Facade):
    _stands_for = "createOpInGraph()"

    def __init__(self, results: tuple[Tensor, ...]) -> None:
        self._results = results

    def outTensor(self, index: int) -> _TensorFacade:
        return _TensorFacade(self._results[index])

    def outId(self, index: int) -> str:
        return self._results[index].id


class _OpClass(_Facade):
    """What a C++ binding exports for one op."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in, self._stands_for = stand_in, stand_in.op

    @names_user_line
    def createOpInGraph(
        self,
        graph: _GraphFacade,
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
        *args: Any,
        **kwargs: Any,
    ) -> _OpFacade:
        if not isinstance(graph, _GraphFacade) or graph.graph is not get_current_graph():
            raise ValueError(f"{self._stands_for} must be given the current graph's _pb_graph")
        tensors = [
            graph.graph.get_tensor(inputs[index]) if index in inputs else None
            for index in range(max(inputs, default=-1) + 1)
        ]
        ordered = [value for value in args if not isinstance(value, _OpSettings)]
        named = {name: value for name, value in kwargs.items() if not isinstance(value, _OpSettings)}
        return _OpFacade(self._stand_in.apply(tensors, ordered, named, max(outputs, default=-1) + 1))

    create_op_in_graph = createOpInGraph


class _SessionFacade(_Facade):
    _stands_for = "_pb_session"

    def __init__(self, session: Session) -> None:
        self._session = session

    def setEngineIsLoaded(self, loaded: bool) -> None:
        """The engine is always loaded, and entering the session sends the weights again."""

    @names_user_line
    def writeWeights(self, weights: Any) -> None:
        """Overwrite host copies by tensor id. Other ids are skipped."""
        variables = [v for v in self._session.ir.main_graph.variables if v.id in weights.arrays]
        list(overwrite_host_copies({v: checked_data(v, weights.arrays[v.id]) for v in variables}))

    def weightsFromHost(self) -> None:
        self._session.weights_from_host()


def _set_device(session: Session, device: DeviceInfo) -> None:
    connection_of(session).device = device


@names_user_line
def _check_shapes(session: Session, arrays: Mapping[Any, Any], what: str) -> None:
    streams = getattr(connection_of(session).program, what)
    check_streams(arrays, streams, what)
    for stream in streams:
        host_io_of(session).fitted(stream, utils.to_numpy(arrays[stream], stream.dtype, copy=False))


def _to_variable_settings(grouping: ReplicaGrouping, retrieval_mode: str | None = None) -> SimpleNamespace:
    return SimpleNamespace(groups=lambda replicas: list(map(list, grouping.groups)))


def _to_device_info(device_type: str, num_ipus: int = 1) -> DeviceInfo:
    return resolve_device(device_type, num_ipus)


_PRIVATE_NAMES: dict[Any, dict[str, Any]] = {
    Ir: {"_pb_ir": property(_IrFacade)},
    Graph: {
        "_pb_graph": property(_GraphFacade),
        "_create_tensor_id": lambda graph, name=None: name or "t",  # a stand-in's ops name their own results
        "_from_pb": _OutOfScope("_from_pb"),
    },
    Tensor: {"_pb_tensor": property(_TensorFacade), "_from_pb_tensor": staticmethod(lambda pb: pb.tensor)},
    Variable: {"_memmap_arr": Variable.memmap},
    Context: {
        "_get_op_settings": lambda context, name: _OpSettings(),
        "_op_created": lambda context, op: None,  # the hooks have seen the stand-in's ops
        "__getattr__": lambda context, name: refuse(f"get_current_context().{name}"),
    },
    ReplicaGrouping: {"_to_variable_settings": _to_variable_settings},
    Session: {
        "_pb_session": property(_SessionFacade),
        "_device": property(lambda session: connection_of(session).device, _set_device),
        "_set_device": _set_device,
        "_was_attached_stack": property(lambda session: connection_of(session).blocks),
        "_full_input_shape": lambda session, shape: (*host_io_of(session).leading, *shape),
        "_validate_run_inputs": lambda session, inputs: _check_shapes(session, inputs, "inputs"),
        "_validate_run_outputs": lambda session, outputs: _check_shapes(session, outputs, "outputs"),
        "_get_ipu_count": lambda session: ipu_count(connection_of(session).program),
        "_get_ipus_per_replica": lambda session: connection_of(session).program.ipus,
    },
    utils: {"_to_device_info": _to_device_info},
}

for _owner, _members in _PRIVATE_NAMES.items():
    for _name, _member in _members.items():
        setattr(_owner, _name, _member)

BindingFinder(_OpClass).install()
