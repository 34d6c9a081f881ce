"""What an inference executor does with layers that are in train mode."""

from __future__ import annotations

from typing import Any

from poptorch._logging import logger
from popxl.importers.torch.aten_ops import arguments_of, is_aten, may_draw
from popxl.importers.torch.source_lines import line_of

_DROPOUT_RATES = ("dropout_p", "dropout")  # of attention, and of recurrent layers


def _set_argument(node: Any, name: str, value: Any) -> None:
    position = [argument.name for argument in node.target._schema.arguments].index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def switch_off_dropout(graph: Any) -> None:
    """Make each dropout among some ATen ops the identity. Warn of those, and of batch norms that are training."""
    dropouts, norms = [], []
    for node in (node for node in graph.nodes if is_aten(node.target)):
        name = node.target._schema.name
        if "batch_norm" in name:
            given = arguments_of(node.target, node.args, node.kwargs)
            norms += [node] if given.get("training") and given.get("running_mean") is not None else []
        elif may_draw(node.target, node.args, node.kwargs):
            given = arguments_of(node.target, node.args, node.kwargs)
            for rate in ("p",) if "dropout" in name else given.keys() & _DROPOUT_RATES:
                dropouts += [node] if given[rate] else []
                _set_argument(node, rate, 0.0)
    for nodes, layer, effect in (
        (dropouts, "dropout", "an inference executor leaves it out"),
        (norms, "batch norm", "it uses each micro-batch's statistics, and changes its running ones"),
    ):
        if nodes:
            logger.warning(
                "the %s at %s is in train mode: %s. Call eval() on the module before inferenceModel",
                layer,
                line_of(nodes[0]),
                effect,
            )
