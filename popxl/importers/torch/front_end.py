"""What a user of `ModuleTrace` decides: how the module is called, and where its ops go."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from popxl.extending import SourceLine, plain_array, spilled
from popxl.importers.torch.pytrees import arguments_by_name
from popxl.importers.torch.source_lines import forward_line
from popxl.random_seed import create_seeds

if TYPE_CHECKING:
    from popxl.importers.torch.model import TorchModel
    from popxl.importers.torch.tracing.exported import Exported
    from popxl.importers.torch.tracing.python_state import Snapshot
    from popxl.importers.torch.tracing.trace_editor import TraceEditor
    from popxl.ir import Ir


class Place(NamedTuple):
    """Where the ops of a node go. Without a stage, `FrontEnd.finish` gives them one."""

    ipu: int
    stage: int | None = None


class FrontEnd:
    """The steps of one import that `from_torch` and a library take differently, in the order that they come.

    Attributes:
        calls_once: Whether the module is called just once, and `keep_state` gets what that call changed. If not, it
            is called until it is known that no Python state affects its result.
        first_ipu: Where the inputs are.
    """

    calls_once = False
    first_ipu = 0

    def traced_weight(self, name: str, t: Any) -> Any:
        """What stands for a parameter or buffer in the trace. Only its type is read."""
        if t.is_meta:
            raise ValueError(f"{name} has no data yet. Load the weights, or run a lazy module once, first")
        return t

    def named_arguments(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The example arguments, in order, by the names that the graph's inputs get."""
        return arguments_by_name(module, args, kwargs)

    def tracing(self, editor: TraceEditor) -> contextlib.AbstractContextManager[Any]:
        """A block around the module's call and its backward code."""
        return contextlib.nullcontext()

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module on fake tensors."""
        return module(*args, **kwargs)

    def line(self) -> SourceLine:
        """The source line of a node that is being made."""
        return forward_line()

    def note(self) -> Any:
        """What `note_of` will give for a node that is being made, and for those that are derived from it."""
        return None

    def edit_calls(self, graph_module: Any) -> None:
        """Change the graph of the ATen ops as they were called, before any is decomposed."""

    def keep_state(self, present: Snapshot, before: Snapshot, after: Snapshot) -> None:
        """Receive the Python state as it is, which is unchanged, and as it was around the only call."""

    def edit_exported(self, exported: Exported) -> None:
        """Check or change what is about to be converted."""

    def scopes(self, node: Any, path: str) -> Sequence[str]:
        """The name scopes of a node, given the path of its submodule."""
        return path.split(".") if path else []

    def place(self, node: Any, operands: Sequence[Any], paths: Sequence[str]) -> Place:
        """Where a node goes, given its operands but for constants, and the open submodules, outermost first."""
        raise NotImplementedError

    def inner_ipu(self, node: Any, outer: int) -> int:
        """The IPU of a node in a branch or a loop, given that of the op that runs it."""
        return outer

    def converted(
        self, node: Any, operands: Sequence[Any], place: Place, value: Any, ops: Sequence[Any]
    ) -> None:
        """Receive the value of a node, and the ops that were added for it."""

    def weight_data(self, t: Any) -> Any:
        """The first value of a weight's variable."""
        return spilled(plain_array(t))

    def seed_data(self, ir: Ir) -> Any:
        """The first value of the random seed."""
        # Two imports into one Ir differ even if torch.manual_seed comes before each.
        return create_seeds(int(torch.randint(2**62, ())), offset=len(ir.graphs))

    def finish(self, model: TorchModel) -> None:
        """Complete the graph's placement. It has no copies between IPUs yet."""
