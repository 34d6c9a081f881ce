"""What an IPU would do with a Program: memory and cycles. It computes no values."""

from popxl.hardware.chips import Chip
from popxl.model.backend import IpuCosts, cost_model
from popxl.model.results import (
    ComputeSet,
    Finding,
    IpuProfile,
    LiveTensor,
    LoopTrips,
    MemorySample,
    Share,
    Span,
)

__all__ = [
    "Chip",
    "ComputeSet",
    "Finding",
    "IpuCosts",
    "IpuProfile",
    "LiveTensor",
    "LoopTrips",
    "MemorySample",
    "Share",
    "Span",
    "cost_model",
]
