import numpy as np
import torch

import popxl
from popxl import ops
from popxl.errors import DTypeError, ShapeError
from popxl.ops import collectives
from popxl.ops.collectives.primitives import all_gather_rows, all_to_all_rows, receive_from
from tests.ops.table import FLOAT8, NO_GRADIENT, OTHER_NUMBERS, Case, Reject, normal, on_arrays

# Six replicas in two groups, (0, 2, 4) and (1, 3, 5). Replica r has rank r // 2.
REPLICAS, GROUPS, MEMBERS = 6, 2, 3
MOVED = ("int8", "float64", "bool", FLOAT8[0])

# Each reduction over axis 0, with the further dtypes that it is tried in.
REDUCTIONS = {
    "add": (lambda t: t.sum(0), OTHER_NUMBERS),
    "mean": (
        lambda t: t.mean(0) if t.is_floating_point() else t.sum(0).div(len(t), rounding_mode="trunc"),
        ["int8"],
    ),
    "mul": (lambda t: t.prod(0), ["int32"]),
    "min": (lambda t: t.amin(0), ["int32", "bool"]),
    "max": (lambda t: t.amax(0), ["uint32", "bool"]),
    "and": (lambda t: t.bool().all(0).to(t.dtype), ["int32", "bool"]),
    "or": (lambda t: t.bool().any(0).to(t.dtype), ["int32", "bool"]),
    "square_add": (lambda t: t.square().sum(0), ["int32"]),
}


def with_zeros(rng, shape, dtype):
    return normal(rng, shape, dtype) * (rng.random(shape) < 0.7)


def gradient_of(name):
    """A row's fields. The logical reductions are steps, and a product's gradient must survive zeros."""
    if name in ("and", "or"):
        return {"gradient": NO_GRADIENT}
    return {"data": with_zeros} if name == "mul" else {}


def in_groups(function, t, **kwargs):
    return function(t, **{"group": popxl.gcg().ir.replica_grouping(stride=GROUPS), **kwargs})


def per_replica(function):
    """An oracle from `function(the group's stacked tensors, rank)`."""
    return lambda t, *_: torch.stack(
        [function(t[r % GROUPS :: GROUPS], r // GROUPS) for r in range(REPLICAS)]
    )


def shard(t, rank):
    return torch.nn.functional.pad(t.flatten(), (0, -t.numel() % MEMBERS)).reshape(MEMBERS, -1)[rank]


def reduced(name):
    return per_replica(lambda ts, rank: REDUCTIONS[name][0](ts))


def joined(axis):
    return per_replica(lambda ts, rank: torch.cat(list(ts), axis))


def stacked(axis):
    return per_replica(lambda ts, rank: torch.stack(list(ts), axis))


def own_part(axis):
    return per_replica(lambda ts, rank: ts[rank].chunk(MEMBERS, axis)[rank])


def own_entry(axis):
    return per_replica(lambda ts, rank: ts[rank].select(axis, rank))


own_shard = per_replica(lambda ts, rank: shard(ts[rank], rank))
joined_shards = per_replica(lambda ts, rank: ts.flatten()[:10].reshape(2, 5))


def as_shard(function, t, meta_shape=(2, 5), **kwargs):
    return in_groups(function, ops.casts.with_meta_shape_(t, meta_shape), **kwargs)


def as_plain_tensor(function, t, **kwargs):
    """The harness's seeds are not shards."""
    return ops.casts.with_meta_shape_(in_groups(function, t, **kwargs), ())


def across_replicas(function, oracle, shape, kwargs=(), call=in_groups, **more):
    return Case(function, oracle, [shape], dict(kwargs), call, replicas=REPLICAS, **more)


def moving(function, oracle, gradient, shape, kwargs=(), **more):
    """The gradient of a gather is a slice and the reverse, which is not what PyTorch would derive."""
    return across_replicas(
        function, oracle, shape, kwargs, gradient=gradient, twice=False, exact=True, saves=0, **more
    )


def across_ipus(function, oracle, kwargs=(), **more):
    def call(function, *ts, ipus=(2, 0, 1), **kwargs):
        results = function(ts, ipus, **kwargs)
        assert [result.ipu for result in results] == list(ipus)
        return results

    return Case(function, oracle, [(2, 5)] * 3, dict(kwargs), call, **more)


def summed(a, b, c, *_):
    return [a + b + c] * 3


def unchanged(a, b, c, *_):
    return [a, b, c]


def with_group(make):
    return lambda function, t, **_: function(t, group=make(popxl.gcg().ir))


BAD_GROUPS = [
    Reject(TypeError, group=collectives.CommGroup()),
    Reject(ValueError, group=popxl.Ir(REPLICAS).replica_grouping(), match="belongs to"),
    Reject(
        NotImplementedError,
        call=with_group(lambda ir: ir.replica_grouping_from_assignments([0, 0, 1, 0, 1, 1])),
    ),
]
BAD_REDUCTIONS = [
    Reject(ValueError, op="sum"),
    Reject(DTypeError, dtype="bool"),
    Reject(DTypeError, dtype=FLOAT8[0]),
]
BAD_AXES = [Reject(ValueError, axis=0.0), Reject(ValueError, axis=None), Reject(ShapeError, axis=2)]
BAD_LISTS = [
    *BAD_REDUCTIONS,
    Reject(ValueError, ipus=(0, 1)),
    Reject(ValueError, ipus=(0, 1, -1)),
    Reject(ValueError, call=lambda function, *ts: function([])),
    Reject(ValueError, call=lambda function, *ts: function([popxl.variable(1.0)]), match="no IPU"),
    Reject(ShapeError, [(2, 5), (2, 5), (5, 2)]),
    Reject(DTypeError, call=lambda function, a, b, c: function([a, ops.cast(b, popxl.int32)])),
]

CASES = [
    *(
        across_replicas(
            collectives.replicated_all_reduce,
            reduced(name),
            (2, 11),
            {"op": name},
            name=name,
            also=also,
            **gradient_of(name),
        )
        for name, (_, also) in REDUCTIONS.items()
    ),
    *(
        across_replicas(
            collectives.replicated_all_reduce,
            reduced("add"),
            shape,
            in_place=collectives.replicated_all_reduce_,
            rejects=BAD_GROUPS + BAD_REDUCTIONS if not shape else (),
        )
        for shape in [(), (37, 41), (36, 41)]  # the larger ones are scattered first, with and without padding
    ),
    *(
        across_replicas(
            collectives.replicated_reduce_scatter,
            per_replica(lambda ts, rank, name=name: shard(REDUCTIONS[name][0](ts), rank)),
            shape,
            {"op": name},
            name=name,
            **gradient_of(name),
            rejects=BAD_GROUPS + BAD_REDUCTIONS if name == "add" else (),
        )
        for name, shape in {
            "add": (2, 5),
            "mean": (3, 4),
            "mul": (),
            "min": (4,),
            "max": (7,),
            "square_add": (5,),
            "or": (4,),
        }.items()
    ),
    moving(
        collectives.replica_sharded_slice,
        own_shard,
        joined_shards,
        (2, 5),
        call=as_plain_tensor,
        also=MOVED,
        rejects=BAD_GROUPS,
    ),
    moving(
        collectives.replicated_slice,
        own_part(0),
        joined(0),
        (6, 5),
        also=MOVED,
        rejects=[*BAD_GROUPS, *BAD_AXES, Reject(ValueError, axis=1)],
    ),
    moving(collectives.replicated_slice, own_part(-1), joined(-1), (2, 9), {"axis": -1}),
    moving(collectives.replicated_slice, own_entry(2), stacked(2), (2, 4, 3, 5), {"axis": 2}),
    moving(collectives.replicated_slice, own_entry(0), stacked(0), (3,)),
    moving(
        collectives.replicated_all_gather,
        joined(0),
        own_part(0),
        (2, 5),
        also=MOVED,
        rejects=[
            *BAD_GROUPS,
            *BAD_AXES,
            Reject(ValueError, output_shape="flat"),
            Reject(ShapeError, call=as_shard, meta_shape=(31,)),
        ],
    ),
    moving(collectives.replicated_all_gather, joined(-2), own_part(-2), (2, 1, 5), {"axis": -2}),
    moving(collectives.replicated_all_gather, stacked(0), own_entry(0), ()),
    *(
        moving(
            collectives.replicated_all_gather,
            stacked(axis),
            own_entry(axis),
            (2, 5),
            {"axis": axis, "output_shape": "new_axis"},
            name=f"new_axis_{axis}",
        )
        for axis in (0, 1, -1)
    ),
    moving(
        collectives.replicated_all_gather,
        joined_shards,
        own_shard,
        (4,),
        {"axis": 7},
        call=as_shard,
        name="shards",
    ),
    moving(
        collectives.replicated_all_gather,
        per_replica(lambda ts, rank: ts.flatten()),
        per_replica(lambda ts, rank: ts[rank].reshape(MEMBERS, 2, 5)[rank]),
        (2, 5),
        {"output_shape": "meta_shape"},
        name="flat",
    ),
    *(
        across_replicas(
            collectives.replicated_all_gather,
            oracle,
            shape,
            {**kwargs, "sum_gradients": True},
            call,
            name=f"summing_{name}",
        )
        for name, oracle, shape, kwargs, call in [
            ("concat", joined(1), (2, 3, 4), {"axis": 1}, in_groups),
            ("new_axis", stacked(1), (2, 5), {"axis": 1, "output_shape": "new_axis"}, in_groups),
            ("shards", joined_shards, (4,), {}, as_shard),
        ]
    ),
    across_replicas(all_gather_rows, stacked(0), (5,)),
    across_replicas(all_to_all_rows, per_replica(lambda ts, rank: ts[:, rank]), (MEMBERS, 5)),
    across_replicas(receive_from, per_replica(lambda ts, rank: ts[rank - 1]), (5,), {"senders": (2, 0, 1)}),
    across_replicas(
        collectives.replicated_permute,
        per_replica(lambda ts, rank: ts[rank - 1] if rank else torch.zeros_like(ts[0])),
        (2, 5),
        {"pairs": [(1, 2), (0, 1)]},
        also=MOVED,
        exact=True,
        saves=0,
        rejects=[
            *BAD_GROUPS[:2],
            Reject(ValueError, pairs=[(0, 1), (2, 1)], match="target of both 0 and 2"),
            Reject(ValueError, pairs=[(0, 3)], match="0 to 2"),
            Reject(ValueError, pairs=[(-1, 0)], match="0 to 2"),
            Reject(ValueError, pairs=(0, 1), match="list of"),
            Reject(TypeError, pairs=[(0, 1.0)]),
        ],
    ),
    across_replicas(
        collectives.replicated_all_to_all,
        per_replica(lambda ts, rank: torch.cat([t.chunk(MEMBERS, 1)[rank] for t in ts], 2)),
        (2, 6, 2),
        {"split_axis": 1, "concat_axis": -1},
        also=MOVED,
        exact=True,
        saves=0,
        rejects=[Reject(ValueError, split_axis=0, match="3 equal parts"), Reject(ShapeError, concat_axis=3)],
    ),
    across_ipus(collectives.all_reduce, summed, saves=0, rejects=BAD_LISTS),
    *(
        across_ipus(
            collectives.all_reduce,
            lambda *ts, reduce=reduce: [reduce(torch.stack(ts))] * 3,
            {"op": name},
            name=name,
            also=also,
            **gradient_of(name),
        )
        for name, (reduce, also) in REDUCTIONS.items()
        if name != "add"
    ),
    across_ipus(
        collectives.all_reduce_identical_inputs,
        unchanged,
        gradient=summed,
        twice=False,
        saves=0,
        rejects=BAD_LISTS,
    ),
    across_ipus(
        collectives.all_reduce_identical_grad_inputs,
        summed,
        gradient=unchanged,
        twice=False,
        saves=0,
        rejects=BAD_LISTS,
    ),
    Case(
        ops.replication_index,
        on_arrays(lambda t: t + np.arange(5)),
        [()],
        call=lambda function, t: t + function(),
        dtypes=["int32"],
        replicas=5,
    ),
]
