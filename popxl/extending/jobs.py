"""Jobs of several processes."""

from popxl.distributed.job import has_joined as has_joined_job
from popxl.distributed.job import join as join_job
from popxl.distributed.job import join_early as join_job_early
from popxl.distributed.job import leave as leave_job
from popxl.distributed.job import synchronize as synchronize_job
from popxl.distributed.launch import Launch, current_launch
from popxl.session.across_instances import gather_replicas, is_one_instances_rows

__all__ = [
    "Launch",
    "current_launch",
    "gather_replicas",
    "has_joined_job",
    "is_one_instances_rows",
    "join_job",
    "join_job_early",
    "leave_job",
    "synchronize_job",
]
