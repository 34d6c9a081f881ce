"""Python functions that run in place of C++ custom ops."""

from popxl.editing.stand_ins.registry import StandIn, find_stand_in, stand_in, stand_in_advice
from popxl.editing.stand_ins.rotary import rotate_heads
