"""Builds a whole training or inference step from one micro-batch's graph and a plan."""

from popxl_addons.optimizers import Location
from popxl_addons.trainer.locations import Locations
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.outputs import OutputStream
from popxl_addons.trainer.plan import Output, StepPlan
from popxl_addons.trainer.session import StepSession
from popxl_addons.trainer.splitting import ProposedSplit, propose_split
from popxl_addons.trainer.step import Step

__all__ = [
    "Location",
    "Locations",
    "MicroBatch",
    "Output",
    "OutputStream",
    "ProposedSplit",
    "Step",
    "StepPlan",
    "StepSession",
    "propose_split",
]
