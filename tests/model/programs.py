"""Programs that are only estimated."""

import popxl
from popxl import ops

MIB = 2**20


def never():
    raise AssertionError("the model read a variable's data")


def weight(*shape, dtype=popxl.float16, name=None):
    return popxl.variable(popxl.DeferredData(shape, dtype, never), name=name)


def load(*shape, dtype=popxl.float16):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def keep(t):
    """Use a result without a transfer."""
    ops.var_updates.copy_var_update_(weight(*t.shape, dtype=t.dtype), t)


def program(build, replicas=1, **options):
    ir = popxl.Ir(replication=replicas)
    for name, value in options.items():
        setattr(ir.options, name, value)
    with ir.main_graph, popxl.in_sequence():
        build()
    return ir


def estimate(build, chip=None, **settings):
    return checked(popxl.estimate(program(build, **settings), chip))


def checked(profile):
    """The profile, checked for what must hold of every one."""
    ends = {}
    for span in profile.timeline:
        assert ends.get((span.ipu, span.tile_set), 0) <= span.start
        ends[span.ipu, span.tile_set] = span.start + span.cycles
    assert max(ends.values(), default=0) == profile.cycles
    for ipu in profile.ipus:
        parts = ("compute", "exchange", "host", "remote", "collective", "sync", "idle")
        assert sum(getattr(ipu, f"{part}_cycles") for part in parts) == profile.cycles
        assert sum(t.nbytes for t in ipu.live_at_peak) == ipu.peak_bytes
        assert sum(ipu.memory_by_role.values()) == ipu.peak_bytes and "unknown" not in ipu.memory_by_role
        assert max(sample.nbytes for sample in ipu.memory) <= ipu.peak_bytes
    busy = sum(profile.cycles - ipu.idle_cycles + ipu.io_cycles for ipu in profile.ipus)
    for shares in (profile.by_op, profile.by_line, profile.by_scope, profile.by_graph):
        assert sum(share.cycles for share in shares) == busy
    return profile


def messages(profile, topic):
    return "\n".join(finding.message for finding in profile.findings if finding.topic == topic)
