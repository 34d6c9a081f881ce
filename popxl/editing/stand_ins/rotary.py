"""The stand-in that comes registered: the rotary embedding of Graphcore's Llama and Dolly."""

from __future__ import annotations

from popxl._ir import Tensor
from popxl.editing.custom import custom_op
from popxl.editing.stand_ins.registry import stand_in
from popxl.errors import ShapeError
from popxl.ops import rotary_embedding, unsqueeze


@custom_op
def _rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, interleaved: bool) -> Tensor:
    sin, cos = (unsqueeze(table, -2) for table in (sin, cos))  # the same for every head
    return rotary_embedding(t, cos, sin, interleaved)


@_rotary_pos_embed.gradient
def _(g: Tensor, y: Tensor, t: Tensor, sin: Tensor, cos: Tensor, interleaved: bool) -> dict[str, Tensor]:
    return {"t": _rotary_pos_embed(g, -sin, cos, interleaved)}


@stand_in("RotaryPosEmbedOp", binding="rotary_pos_embed_binding")
def rotate_heads(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int, interleaved: bool = False) -> Tensor:
    """Rotate the first `rotary_dim` features of each head by its position's angles. Only `t` has a gradient."""
    if sin.shape[-1:] != (rotary_dim / 2,):
        raise ShapeError(
            f"{rotary_dim} features need tables of {rotary_dim / 2:g} columns, not {sin.shape}. Set rotary_dim"
        )
    y: Tensor = _rotary_pos_embed(t, sin, cos, interleaved)
    return y
