"""Collectives across IPUs and across replicas."""

from popxl.ops.collectives.comm_group import CommGroup, CommGroupType
