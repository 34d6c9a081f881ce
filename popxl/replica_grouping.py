"""Groups of replicas, for variables and collectives."""

from popxl._ir.replica_grouping import ReplicaGrouping

__all__ = ["ReplicaGrouping"]
