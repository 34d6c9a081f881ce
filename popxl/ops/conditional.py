"""Branches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from popxl import dtypes
from popxl._base.arguments import as_int
from popxl._ir import Family, Graph, OpKind, Tensor, get_current_graph
from popxl.errors import CoreError
from popxl.ops.binding import bind
from popxl.ops.call import CallSiteInfo, create_site
from popxl.ops.checks import check_in_graph

__all__ = ["ConditionalSiteInfo", "conditional", "conditional_with_info"]

CONDITIONAL = OpKind(
    "conditional",
    Family.CONDITIONAL,
    sites=(("then_callee", "then_inputs"), ("else_callee", "else_inputs")),
    variadic=frozenset({"then_inputs", "else_inputs"}),
)


def _within(index: int, count: int, what: str) -> int:
    if not 0 <= as_int(index, "the index") < count:
        raise IndexError(f"the conditional has no such {what}")
    return index


class ConditionalSiteInfo(CallSiteInfo):
    """Describes a conditional. Its inputs are the condition, then each branch's arguments."""

    @property
    def called_graph(self) -> tuple[Graph, ...]:  # type: ignore[override]
        """The then-branch and the else-branch."""
        return self._op.called_graphs

    def _argument_count(self, then_branch: bool) -> int:
        return len(self._op.sites[0 if then_branch else 1][1])

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Whether the argument with this index goes to the then-branch."""
        return _within(idx - 1, len(self.inputs) - 1, "branch argument") < self._argument_count(True)

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """The argument's index for an input of one branch."""
        first = 1 if then_branch else 1 + self._argument_count(True)
        return first + _within(idx, self._argument_count(then_branch), "branch input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """The input's index, in whichever branch gets this argument."""
        return idx - 1 - (0 if self.is_parent_index_in_then_branch(idx) else self._argument_count(True))

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        """The result's index for an output's."""
        return _within(idx, len(self.outputs), "output")

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        """The output's index for a result's."""
        return _within(idx, len(self.outputs), "output")


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """As `conditional`, returning the call site. With `check_inputs=False`, inputs may be bound later."""
    check_in_graph(get_current_graph(), cond=cond)
    if cond.dtype is not dtypes.bool or cond.nelms != 1:
        raise CoreError(f"the condition must be one bool, but {cond.name} is {cond.spec}")
    then_callee, then_arguments = bind(then_branch, _listed(then_inputs), then_inputs_dict, check_inputs)
    else_callee, else_arguments = bind(else_branch, _listed(else_inputs), else_inputs_dict, check_inputs)
    then_specs, else_specs = ([t.spec for t in branch.outputs] for branch in (then_branch, else_branch))
    if then_specs != else_specs:
        error = ValueError if len(then_specs) != len(else_specs) else CoreError
        then_text, else_text = (", ".join(map(str, specs)) for specs in (then_specs, else_specs))
        raise error(f"the branches must have like outputs, but give ({then_text}) and ({else_text})")
    operands = {"cond": cond, "then_inputs": then_arguments, "else_inputs": else_arguments}
    return ConditionalSiteInfo(
        create_site(CONDITIONAL, operands, then_callee=then_callee, else_callee=else_callee)
    )


def _listed(inputs: Iterable[Any] | None) -> Iterable[Any]:
    """A lone tensor, array or number is one argument, as it is for a call."""
    if inputs is None:
        return ()
    return inputs if isinstance(inputs, Iterable) and not hasattr(inputs, "shape") else [inputs]


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
) -> tuple[Tensor, ...]:
    """Run one of two graphs, chosen on each replica by a one-element bool, and return its outputs.

    Each branch has its own arguments, bound as for `call`.
    """
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs
