"""Collectives across IPUs and across replicas."""
