"""The graph IR. No other folder touches the private members of its classes."""

from popxl._ir.context import Context, Placement, ReplacedContext, get_current_context, get_current_graph
from popxl._ir.graph import Graph, draft_graph
from popxl._ir.ir import Ir
from popxl._ir.op import Callee, Op
from popxl._ir.op_kind import Family, OpKind, Rule
from popxl._ir.remote_buffer import RemoteBuffer
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.session_options import SessionOptions
from popxl._ir.storage.view import Buffer, Joined, View
from popxl._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl._ir.tensor.base import Constant, Tensor
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.variables import Variable
