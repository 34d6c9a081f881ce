"""Collectives across the IPUs of one replica, and across replicas."""

from popxl.ops.collectives.across_ipus import (
    all_reduce,
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
)
from popxl.ops.collectives.across_replicas import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)
from popxl.ops.collectives.collectives import CollectiveOps
from popxl.ops.collectives.comm_group import CommGroup, CommGroupType
from popxl.ops.collectives.neighbours import replicated_all_to_all, replicated_permute

__all__ = [
    "CollectiveOps",
    "CommGroup",
    "CommGroupType",
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_all_to_all",
    "replicated_permute",
    "replicated_reduce_scatter",
    "replicated_slice",
]
