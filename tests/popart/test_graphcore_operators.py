"""`builder.aiGraphcore` against PyTorch and NumPy: types, values and gradients, and what it refuses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popart
from popart import ReductionType, ScatterReduction
from popxl.errors import BadValueError
from tests.importers.onnx.running import normal
from tests.ops.cases.ctc import by_every_alignment
from tests.popart.models import assert_close, new_session, read, ready, refused, replicated, run

X, IMAGE = normal(3, 4, 2), normal(2, 4, 5, 4)
LOG_PROBS = torch.tensor(normal(4, 2, 3)).log_softmax(2).numpy()
BITS = [np.int32([[5], [-3]]), np.int32([6, -1, 0])]
PLACES = np.int32([2, 0, 2, 2])
CTC = [LOG_PROBS, np.uint32([[1, 1], [2, 0]]), np.uint32([4, 3]), np.uint32([2, 1])]
SPANS = [np.uint32([2, 0, 1]), np.uint32([1, 9, 0]), np.uint32([0, 9, 3])]
LSTM = [X, normal(4, 5, 3, seed=1), normal(4, 3, seed=2), normal(2, 4, 3, seed=3), np.int32([3, 1, 2, 3])]


def row(name, oracle, arrays, *args, **kwargs):
    """`name` is that of a method, or a function of the builder and the ids."""

    def write(builder, ids):
        return (
            name(builder, *ids)
            if callable(name)
            else getattr(builder.aiGraphcore, name)(ids, *args, **kwargs)
        )

    return write, oracle, arrays


def scattered(reduction, how, start):
    def oracle(x, at, initial=None):
        base = x.new_full((3, 3, 2), start) if initial is None else initial
        return base.scatter_reduce(1, at[:, None].expand_as(x), x, how, include_self=initial is not None)

    inputs = ([X, PLACES], [X, PLACES, normal(3, 3, 2, seed=1)])
    return [row("scatterreduce", oracle, arrays, 3, 1, reduction) for arrays in inputs]


def lstm(x, w, bias=None, state=None, lengths=None):
    h, c = x.new_zeros(2, 4, 3) if state is None else state
    outputs = []
    for time, step in enumerate(x):
        f, i, g, o = torch.cat([step, h], 1) @ w + (0 if bias is None else bias[:, None])
        goes_on = torch.tensor(True) if lengths is None else (time < lengths)[:, None]
        c = torch.where(goes_on, f.sigmoid() * c + i.sigmoid() * g.tanh(), c)
        h = torch.where(goes_on, o.sigmoid() * c.tanh(), h)
        outputs.append(h * goes_on)
    return torch.stack(outputs), h, c


def write_convolutions(builder, x, w, bias, line, taps):
    return builder.aiGraphcore.multiconv(
        [[x, w, bias], [line, taps], [x, w, bias]],
        dilations=[[2, 1], [], [1, 1]],
        inDilations=[[], [2], []],
        pads=[[1, 0, 1, 0], [1, -1], []],
        outPads=[[], [], [1, 0, 0, -1]],
        strides=[[1, 2], [1], []],
        availableMemoryProportions=[0.3, 0.4, 0.5],
        partialsTypes=["FLOAT"] * 3,
        planType="serial",
    )


def convolutions(x, w, bias, line, taps):
    spread = line.new_zeros(3, 4, 3).index_copy(2, torch.tensor([0, 2]), line)
    return [
        F.conv2d(x, w, bias, (1, 2), (1, 0), (2, 1), groups=2),
        F.conv1d(F.pad(spread, (1, -1)), taps),
        F.pad(F.conv2d(x, w, groups=2), (0, -1, 1, 0)) + bias[:, None, None],
    ]


def write_packed(builder, data, offsets, lengths, places):
    callback = builder.createSubgraphBuilder()
    x = callback.addUntypedInputTensor()
    callback.addOutputTensor(callback.aiOnnx.add([x, callback.aiOnnx.reducesum([x], axes=[1])]))
    return builder.aiGraphcore.packedDataBlock([data, offsets, lengths, places, lengths], [3], 8, 2, callback)


def packed(data, *_):
    a, b, c = (part + part.sum(0) for part in (data[:2], data[2:5], data[5:]))
    return torch.cat([c, 0 * c, a, b, 0 * c])


def write_ctc(builder, logits, *others):
    log_probs = builder.aiOnnx.log([builder.aiOnnx.softmax([logits], axis=2)])
    return builder.aiGraphcore.ctcloss([log_probs, *others], ReductionType.NoReduction, zeroInfinity=True)


FLOATS = [
    row("reducemedian", lambda x: [t.reshape(1, 1, 1) for t in x.flatten().median(0)], [X]),
    row("reducemedian", lambda x: x.transpose(0, 1).flatten(1).median(1), [X], [2, 0], 0),
    row("reducemedian", lambda x: (x, torch.zeros_like(x).long()), [X], axes=[]),
    row("sort", lambda x: x.sort(1, descending=True), [X], 1, descending=1),
    row("sort", lambda x: x.sort(stable=True), [np.float32([2, 1, 2, 0, 1])], stable=1),
    row("bucketize", torch.bucketize, [X, np.float32([-1, 0, 0.5])]),
    row(
        "bucketize",
        lambda x, e: torch.bucketize(x, e, right=True),
        [np.float32([1, 2]), np.float32([1, 1, 3])],
        1,
    ),
    row("ctcloss", F.ctc_loss, CTC),
    row(
        write_ctc,
        lambda x, *others: F.ctc_loss(x.log_softmax(2), *others, reduction="none", zero_infinity=True),
        [*CTC[:2], np.int32([2, 4]), np.int32([2, 1])],
    ),
    row(write_convolutions, convolutions, [IMAGE, normal(2, 2, 2, 2), normal(2), X, normal(1, 4, 2)]),
    row(
        "groupedgather",
        lambda x, i: torch.stack([x[g, i[g]] for g in range(3)]),
        [X, np.int32([[3, 3], [0, -1], [1, 2]])],
        1,
        3,
    ),
    row("groupedgather", lambda x, i: x[i], [X, PLACES]),
    row(
        "sequenceslice",
        lambda a, b, *_: torch.stack([*a[1:].flatten(1), b[2], a[0].flatten()]),
        [X, normal(4, 8), *SPANS],
    ),
    row(
        "sequenceslice",
        lambda a, b, *_: torch.stack([*a[1:], 0 * b[2], a[0]]),
        [X, normal(4, 4, 2), *SPANS],
        1,
    ),
    row("incrementmod", lambda x: torch.fmod(x + 0.5, 0.75), [X], 0.5, 0.75),
    row("slice", lambda x: x[1:, :, :-1], [X], [9, -1], [1, 0], [0, 2]),
    row(
        write_packed,
        packed,
        [normal(6, 2), np.uint32([0, 2, 5, 6]), np.uint32([2, 3, 1, 0]), np.uint32([2, 4, 0, 1])],
    ),
    row("lstm", lambda *inputs: lstm(*inputs)[::2], LSTM),
    row("lstm", lambda *inputs: lstm(*inputs)[1:], LSTM[:2], outputFullSequence=0),
    row("nearbyint", torch.round, [np.float32([0.5, 1.5, -2.5, 0.7])]),
    row(
        "normalize_image",
        lambda x, a, b: F.pad((x * 0.5 - a) * b, (0, 1)),
        [normal(2, 3), normal(3), normal(3, seed=1)],
        0.5,
    ),
    row("depthtospace", lambda x: F.pixel_shuffle(x, 2), [IMAGE], 2, "CRD"),
    row(
        "scaledadd",
        lambda a, b, s, t: a * s + b * t,
        [X, normal(3, 4, 2, seed=1), np.float32([3]), np.array(-2, np.float32)],
    ),
    row(
        lambda b, x, s: b.aiGraphcore.scaledadd([x, x, "", s], 2.0, 5.0),
        lambda x, s: x * (2 + s),
        [X, normal(1)],
    ),
    row(
        lambda b, x, at: b.aiGraphcore.dynamicslice(
            [x, at, b.aiGraphcore.init([4, 2], "FLOAT", 0, 0)], [0], [1]
        ),
        lambda x, at: x[2],
        [X, np.uint32([2])],
    ),
    row(
        "scatterreduce",
        lambda x, i: F.pad(x, (1, 0)).flip(0),
        [normal(2), np.int32([1, 0])],
        3,
        reduction=ScatterReduction.NoReduction,
    ),
    *scattered(ScatterReduction.Sum, "sum", 0),
    *scattered(ScatterReduction.Max, "amax", 0),
    *scattered(ScatterReduction.Min, "amin", 0),
    *scattered(ScatterReduction.Mul, "prod", 1),
]
WITHOUT_GRADIENTS = [
    row("bitwisenot", torch.bitwise_not, BITS[:1]),
    row("bitwiseand", torch.bitwise_and, BITS),
    row("bitwiseor", torch.bitwise_or, BITS),
    row("bitwisexor", torch.bitwise_xor, BITS),
    row("bitwisexnor", lambda a, b: ~(a ^ b), BITS),
    row("incrementmod", lambda x: torch.fmod(x - 2, 4), BITS[:1], -2, 4),
    row("reducemedian", lambda x: x.median(0), [PLACES], keepdims=0),
    row("shapeddropout", lambda x: x, [X], [4, 1]),
]


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def check(rows, dtype, tolerance, trains):
    """One model holds all the rows. Its loss weighs each element of each float result differently."""
    builder, feeds, expected, terms = popart.Builder(), {}, {}, []
    for write, oracle, arrays in rows:
        arrays = [a.astype(dtype) if a.dtype.kind == "f" else a for a in arrays]
        ids = [builder.addInputTensor(popart.TensorInfo(a)) for a in arrays]
        feeds.update(zip(ids, arrays, strict=True))
        inputs = [
            torch.tensor(a.astype(float if a.dtype.kind == "f" else int), requires_grad=a.dtype.kind == "f")
            for a in arrays
        ]
        total = torch.zeros(())
        for name, result in zip(listed(write(builder, ids)), listed(oracle(*inputs)), strict=True):
            expected[name] = result.detach().numpy().astype(dtype if result.is_floating_point() else np.int32)
            assert builder.getTensorShape(name) == list(result.shape), name
            assert builder.getTensorDtypeString(name) == expected[name].dtype.name, name
            if trains and result.is_floating_point():
                weights = np.asarray(normal(*result.shape, seed=7), dtype)
                product = builder.aiOnnx.mul([name, builder.aiOnnx.constant(weights)])
                terms.append(builder.aiGraphcore.identityloss([product], ReductionType.Sum))
                total = total + (result * torch.tensor(weights)).sum()
        if total.requires_grad:
            total.backward()
            graded = [
                (name, t.grad)
                for name, t in zip(ids, inputs, strict=True)
                if t.grad is not None and t.grad.any()
            ]
            expected.update(
                (popart.reservedGradientPrefix() + name, g.numpy().astype(dtype)) for name, g in graded
            )
    session = ready(builder, list(expected), loss=builder.aiOnnx.sum(terms) if trains else None)
    for name, found in run(session, feeds).items():
        assert (found.shape, found.dtype) == (expected[name].shape, expected[name].dtype), name
        np.testing.assert_allclose(found, expected[name], tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 1e-2)])
def test_values_and_gradients(dtype, tolerance):
    check(FLOATS, dtype, tolerance, trains=True)


def test_inference():
    check(WITHOUT_GRADIENTS, np.float32, 0, trains=False)


def declared(*arrays):
    builder = popart.Builder()
    ids = [builder.addInputTensor(popart.TensorInfo(a)) for a in arrays]
    return builder, ids, dict(zip(ids, arrays, strict=True))


def test_operators_that_change_the_type():
    pixels, numbers = np.uint8([[0, 128, 255]]), np.float16([1, 2, 3])
    builder, (image, three, half, *ctc), feeds = declared(pixels, numbers, LOG_PROBS.astype(np.float16), *CTC)
    normalised = builder.aiGraphcore.normalize_image([image, three, three], 0.25)
    loss = builder.aiGraphcore.ctcloss([half, *ctc[1:]], ReductionType.Sum, 0, "FLOAT")
    paths = builder.aiGraphcore.ctcbeamsearchdecoder([ctc[0], ctc[2]], top_paths=3)
    found = run(ready(builder, [normalised, loss, *paths]), feeds)
    assert [a.dtype.name for a in found.values()] == ["float16", "float32", "float32", "uint32", "uint32"]
    assert found[normalised].tolist() == [[-1, 60, 182.25, 0]]
    labels = [torch.tensor(a.astype(int)) for a in CTC[1:]]
    assert_close(found[loss], F.ctc_loss(torch.tensor(feeds[half]).float(), *labels, reduction="sum").numpy())
    for name, expected in zip(paths, by_every_alignment(LOG_PROBS, CTC[2], 0, 3), strict=True):
        assert_close(found[name], expected)


def test_shaped_dropout_shares_its_mask_with_its_gradient():
    builder, (x,), feeds = declared(np.ones((400, 3), np.float32))
    y, gradient = builder.aiGraphcore.shapeddropout([x], [400, 1], 0.2), popart.reservedGradientPrefix() + x
    session = ready(builder, [y, gradient], loss=builder.aiGraphcore.identityloss([y], ReductionType.Sum))
    session.setRandomSeed(1)
    first, second = run(session, feeds), run(session, feeds)
    assert set(first[y].sum(1)) == {0, 3.75} and 0.1 < np.mean(first[y] == 0) < 0.3
    assert (first[y] == first[gradient]).all() and (first[y] != second[y]).any()


def test_batch_norm_keeps_an_unbiased_running_variance():
    builder, (x,), feeds = declared(X)
    start = {
        "scale": normal(4),
        "bias": normal(4, seed=1),
        "mean": normal(4, seed=2),
        "var": np.ones(4, np.float32),
    }
    weights = [builder.addInitializedInputTensor(array, name) for name, array in start.items()]
    y, *_ = builder.aiGraphcore.batchnormalization([x, *weights], 5, momentum=0.75)
    session = ready(builder, [y], loss=builder.aiGraphcore.l1loss([y], 1.0))
    scale, bias, mean, var = map(torch.tensor, start.values())
    assert_close(
        run(session, feeds)[y], F.batch_norm(torch.tensor(X), mean, var, scale, bias, True, 0.25).numpy()
    )
    running = {"mean": mean.numpy(), "var": var.numpy()}
    assert_close(read(session, running), running)


@pytest.mark.parametrize("trains", [False, True])
def test_copy_var_update_lasts(trains):
    builder, (x,), _ = declared(np.float32([0, 0]))
    total = builder.addInitializedInputTensor(np.float32([1, 2]))
    stored = builder.aiGraphcore.copyvarupdate([total, builder.aiOnnx.add([total, x])])
    loss = builder.aiGraphcore.l1loss(
        [builder.aiOnnx.mul([x, builder.addInitializedInputTensor(normal(2))])], 1.0
    )
    session = ready(builder, [loss if trains else stored], 2, loss=loss if trains else None)
    for _ in range(2):
        found = run(session, {x: np.float32([[1, 1], [10, 10]])})
    assert trains or found[stored].tolist() == [[13, 14], [23, 24]]
    assert read(session, {total: normal(2)})[total].tolist() == [23, 24]


def test_a_callee_stores_and_prints_what_it_does_not_return(capfd):
    builder, (x,), _ = declared(np.float32([3, 4]))
    total, callee = builder.addInitializedInputTensor(np.float32([1, 2])), builder.createSubgraphBuilder()
    old, step = callee.addUntypedInputTensor(), callee.addUntypedInputTensor()
    callee.aiGraphcore.copyvarupdate([old, callee.aiOnnx.add([old, step])])
    callee.aiGraphcore.printtensor([step], title="inside")
    callee.addOutputTensor(callee.aiOnnx.neg([old]))
    (y,) = builder.aiGraphcore.call([total, x], 1, callee)
    assert run(ready(builder, [y], 2), {x: np.float32([[3, 4]] * 2)})[y].tolist() == [[-1, -2], [-4, -6]]
    assert capfd.readouterr().err.count("inside") == 2
    builder.aiGraphcore.copyvarupdate([x, y])
    with refused("only in an initializer"):
        new_session(builder, [y])


def test_all_reduce():
    builder, (x,), _ = declared(np.float32([0]))
    kinds, reduce = popart.CommGroupType, builder.aiGraphcore.replicatedallreduce
    expected = {
        reduce([x]): [15] * 4,
        reduce([builder.aiOnnx.constant(np.float32([1]))]): [4] * 4,
        reduce([x], commGroup=popart.CommGroup(kinds.Consecutive, 2)): [3, 3, 12, 12],
        reduce([x], popart.CollectiveOperator.Max, popart.CommGroup(kinds.Orthogonal, 2)): [4, 8, 4, 8],
        reduce([x], commGroup=popart.CommGroup(kinds.Ungrouped, 0)): [1, 2, 4, 8],
    }
    found = run(ready(builder, list(expected), ipus=4, **replicated(4)), {x: np.float32([1, 2, 4, 8])})
    assert {name: array.ravel().tolist() for name, array in found.items()} == expected
    with pytest.raises(popart.popart_exception, match="3 replicas cannot form groups of 2"):
        new_session(builder, list(expected), ipus=3, **replicated(3))


@pytest.mark.parametrize("trains", [False, True])
def test_abort(trains):
    builder, (x,), _ = declared(np.float32([0]))
    y = builder.aiGraphcore.l1loss(
        [builder.aiOnnx.add([x, builder.addInitializedInputTensor(np.float32([2]))])], 1.0
    )
    assert builder.aiGraphcore.abort([x], "guard") is None
    session = ready(builder, [y], loss=y if trains else None)
    with pytest.raises(popart.poplar_runtime_error, match="'guard' stopped the run"):
        run(session, {x: np.float32([0.5])})
    assert run(session, {x: np.float32([0])})[y] == 2
    builder.aiGraphcore.abort()
    with pytest.raises(popart.poplar_runtime_error, match="an Abort node"):
        run(ready(builder, [y], loss=y if trains else None), {x: np.float32([0])})


def test_print_format(capfd):
    builder, (x,), feeds = declared(np.float32([1.5, 2, 3, 4.25]))
    y = builder.aiGraphcore.printtensor([x], 0, "", "t", 3, 1, 75, 3, 2, ",", "(", ")")
    run(ready(builder, [y]), feeds)
    assert "t: (1.50e+00,...,4.25e+00)" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("message", "name", "arrays", "args"),
    [
        ("must be a vector", "bucketize", [X, X], ()),
        ("share a dtype", "bucketize", [X, PLACES], ()),
        ("out of range", "reducemedian", [X], ([3],)),
        ("must be one of", "bitwisenot", [X], ()),
        (r"interval \[0,1\)", "shapeddropout", [X], ([1], 1.0)),
        ("broadcast", "shapeddropout", [X], ([3],)),
        ("axis 0 holds the groups", "groupedgather", [X, np.int32([0, 1, 2])], (0, 3)),
        ("rows of one size", "sequenceslice", [X, normal(4, 7), *SPANS], ()),
        ("weights must have the shape", "lstm", [X, normal(4, 4, 3)], ()),
        ("3 channels", "normalize_image", [X, normal(3), normal(3)], ()),
        ("blocks of 3", "depthtospace", [IMAGE], (3,)),
        ("cannot be stored", "copyvarupdate", [X, IMAGE], ()),
        ("axis_size is 2", "scatterreduce", [X, PLACES, X], (2, 1)),
        ("third input", "dynamicslice", [X, np.int32([0]), X], ([0], [1])),
        ("blank must be", "ctcloss", CTC, (ReductionType.Sum, 3)),
    ],
)
def test_a_session_refuses(message, name, arrays, args):
    builder, ids, _ = declared(*arrays)
    with pytest.warns(RuntimeWarning, match=message):
        outputs = listed(getattr(builder.aiGraphcore, name)(ids, *args))
    with refused(message):
        new_session(builder, outputs)


def test_the_builder_refuses():
    builder, pair, _ = declared(IMAGE, normal(1, 4, 2, 2))
    with refused("2 entries, but there are 1"):
        builder.aiGraphcore.multiconv([pair], strides=[[1, 1], [1, 1]])
    with refused("needs 4 `pads`"):
        builder.aiGraphcore.multiconv([pair], pads=[[1, 1]])
    with refused(r"a list of \[x, w\]"):
        builder.aiGraphcore.multiconv(pair)
    with refused("popart.ScatterReduction", TypeError):
        builder.aiGraphcore.scatterreduce(pair, 2, reduction=ReductionType.Sum)


def test_a_run_stops_at_unsorted_edges_and_at_rows_out_of_range():
    builder, (x, edges, *spans), feeds = declared(X, np.float32([0, 1]), *SPANS)
    outputs = [builder.aiGraphcore.bucketize([x, edges]), builder.aiGraphcore.sequenceslice([x, x, *spans])]
    session, feeds[spans[2]] = ready(builder, outputs), np.uint32([0, 9, 2])
    with pytest.raises(BadValueError, match="must ascend"):
        run(session, feeds | {edges: np.float32([1, 0])})
    with pytest.raises(BadValueError, match="beyond the last row"):
        run(session, feeds | {spans[0]: np.uint32([3, 0, 0])})
