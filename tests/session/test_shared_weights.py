"""Each weight is held once, and the host copy and the device still behave as two."""

import errno
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops, tiles
from popxl._base import file_backing, pages
from popxl.errors import RunError
from popxl.extending import HandedOver, edit_variable, in_pieces, peek_variables
from popxl.session.session import connection_of
from tests.building import numbered, refused, store
from tests.robustness.programs import unsanitized

# One in ordinary memory, and one of whole pages and a bit.
each_size = pytest.mark.parametrize("size", [5, pages.PAGED_BYTES // 4 + 3])
measures_memory = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MB = 1 << 20


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def mapped(tmp_path, data, mode):
    data.tofile(tmp_path / "data")
    return np.memmap(tmp_path / "data", data.dtype, mode, shape=data.shape)


def on_chip(data, **arguments):
    w = popxl.variable(data, **arguments)
    return w, store(w)


def remote(data):
    buffer = popxl.remote_buffer(getattr(data, "array", data).shape, popxl.float32, 3)
    return popxl.remote_variable(data, buffer, 1), store(ops.remote_load(buffer, popxl.variable(1)))


each_kind = pytest.mark.parametrize("kind", [on_chip, remote])


def device_arrays(session, w):
    """The memory that each replica's kernels read."""
    connection = connection_of(session)
    at = connection._weights._locations[w]
    size, parts = w.dtype.itemsize, connection.state.executable._memory.parts
    return [next(parts(at.buffer, h.replica, at.start * size, at.length * size)) for h in at.holders]


@each_kind
@each_size
@pytest.mark.parametrize("disabled", [(), "share_weights"])
def test_replicas_and_sessions_read_the_host_copy_itself(kind, size, disabled):
    with popxl.Ir(3).main_graph as main:
        w, sink = kind(numbered(size))
    options = popxl.CompilationOptions(disabled=disabled)
    with popxl.Session(main.ir, options=options) as first, popxl.Session(main.ir, options=options) as second:
        first.weights_to_host()
        host = peek_variables(first, [w])[w]
        shared = [np.shares_memory(host, a) for s in (first, second) for a in device_arrays(s, w)]
        assert shared == [not disabled] * 6 and not host.flags.writeable
        second.write_variable_data(w, -numbered(size))
        assert_array_equal(first.run()[sink], [numbered(size)] * 3)
        assert_array_equal(second.run()[sink], [-numbered(size)] * 3)
        first.weights_to_host()
        assert_array_equal(first.get_tensor_data(w), numbered(size))
        assert_array_equal(second.run()[sink], [-numbered(size)] * 3)


@each_kind
@each_size
@pytest.mark.parametrize("source", ["array", "handed over", "r+", "c", "full disk"])
@pytest.mark.parametrize("reads_first", [False, True])
def test_edits_reach_the_device_only_when_it_is_sent_them(
    ir, tmp_path, monkeypatch, kind, size, source, reads_first
):
    def full(*_):
        raise OSError(errno.ENOSPC, "no space")

    if source == "full disk":
        monkeypatch.setattr(os, "pwrite", full)
    given = mapped(tmp_path, numbered(size), source) if source in ("r+", "c") else numbered(size)
    w, sink = kind(HandedOver(given) if source == "handed over" else given)
    if source == "array":
        given += 1
    session = popxl.Session(ir)
    view = session.get_tensor_data(w)[::-1] if reads_first else None
    with session:
        view = view if reads_first else session.get_tensor_data(w)[::-1]
        view[...] = 7
        assert_array_equal(session.run()[sink], numbered(size))
        session.weights_from_host()
        view[...] = 8
        assert (session.run()[sink] == 7).all()
        session.weights_to_host()
        assert (view == 7).all()
        session.write_variable_data(w, written := -numbered(size))
        assert_array_equal(view[::-1], written)
        written[...] = view[0] = 9
        del view
        assert_array_equal(session.run()[sink], -numbered(size))
        assert session.get_tensor_data(w)[-1] == 9
    if source == "handed over":
        assert_array_equal(given, numbered(size))


@pytest.mark.parametrize("deferred", [False, True])
def test_shards_of_a_mapped_tensor_are_handed_over(tmp_path, deferred):
    whole = mapped(tmp_path, numbered(4, 6), "r")
    rows, columns = whole[::2], whole.reshape(4, 2, 3).transpose(1, 0, 2)

    def given(array):
        return (
            popxl.DeferredData(array.shape, "float32", lambda: HandedOver(array))
            if deferred
            else HandedOver(array)
        )

    with popxl.Ir(4).main_graph as main:
        pairs = main.ir.replica_grouping(group_size=2)
        made = [on_chip(given(shards), replica_grouping=pairs) for shards in (rows, columns)]
        made.append(on_chip(given(rows), replica_grouping=pairs, dtype=popxl.float16))
        assert np.shares_memory(popxl.constant(HandedOver(whole)).data, whole)
    with popxl.Session(main.ir) as session:
        outputs = session.run()
        for (_, sink), shards in zip(made, (rows, columns, rows), strict=True):
            assert_array_equal(outputs[sink], shards[[0, 0, 1, 1]])
        assert [np.shares_memory(device_arrays(session, w)[3], whole) for w, _ in made] == [
            True,
            False,
            False,
        ]
        w, sink = made[0]
        session.write_variable_data(w, HandedOver(whole[1::2]))
        assert np.shares_memory(device_arrays(session, w)[3], whole[3])
        edit_variable(session, w, lambda array: array[0].fill(-1))
        assert session.run()[sink][:, 0].tolist() == [-1, -1, 18, 18]
        with pytest.raises(ZeroDivisionError):
            edit_variable(session, w, lambda array: (array[1].fill(-2), 1 / 0))
        assert session.run()[sink][:, 0].tolist() == [-1, -1, -2, -2]
    assert_array_equal(whole, numbered(4, 6))


@pytest.mark.parametrize("is_large", [False, pytest.param(True, marks=measures_memory)])
def test_a_file_may_change_if_it_is_small_or_already_open_for_writing(ir, tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("popxl.session.weights._MOST_COPIED_FILES", 0)
    _, sink = on_chip(mapped(tmp_path, np.zeros(5000, np.float32), "r"))
    writer = np.memmap(tmp_path / "data", np.float32, "r+") if is_large else None
    with popxl.Session(ir) as session:
        writer = writer if is_large else np.memmap(tmp_path / "data", np.float32, "r+")
        for value in (1, 2):  # the second write finds its pages dirty, and so leaves the file's time alone
            writer[...] = value
            assert (session.run()[sink] == value - 1).all()
            session.weights_from_host()
        os.truncate(tmp_path / "data", 0)
        assert (session.run()[sink] == 2).all()


def test_a_file_that_changes_under_the_device_is_an_error(ir, tmp_path, monkeypatch):
    monkeypatch.setattr("popxl.session.weights._MOST_COPIED_FILES", 0)
    w, _ = on_chip(mapped(tmp_path, np.zeros(5, np.float32), "r"), name="w")
    first, path = store(w[0]), tmp_path / "data"
    with popxl.Session(ir) as session:
        with path.open("r+b") as file:
            file.write(np.float32(3).tobytes())
        with refused(RunError, "data has changed while the device reads w"):
            session.run()
        session.weights_from_host()
        path.rename(moved := tmp_path / "moved")
        path.write_bytes(b"another")
        assert session.run()[first] == 3
        os.truncate(moved, 4)
        with refused(RunError, "has changed"):
            session.run()
    with pytest.raises(RunError, match="shorter"), session:
        pass


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_store_over_a_borrowed_entry_is_undone_or_fetched(tmp_path, monkeypatch, mode):
    def fail(*_):
        raise KeyError

    monkeypatch.setattr("popxl.session.weights._MOST_COPIED_FILES", 0)
    file = mapped(tmp_path, numbered(3, 2), mode)
    with popxl.Ir(2).main_graph as main, popxl.in_sequence():
        buffer, fails = popxl.remote_buffer((2,), popxl.float32, 3), popxl.variable(True)
        weights = [
            popxl.remote_variable(HandedOver(row) if mode == "r" else row, buffer, k)
            for k, row in enumerate(file)
        ]
        own = ops.replication_index()
        ops.remote_store(buffer, own, ops.remote_load(buffer, own) + 10)
        sink = store(both := ops.remote_load(buffer, 0) + ops.remote_load(buffer, 1))
        popxl.call_host(fail, [both], fails)
    with popxl.Session(main.ir) as session:
        with pytest.raises(KeyError):
            session.run()
        session.write_variable_data(fails, False)
        assert session.run()[sink].tolist() == [[12, 14]] * 2
    assert [session.get_tensor_data(w).tolist() for w in weights] == [[10, 11], [2, 3], [4, 5]]
    assert file[0, 0] == (10 if mode == "r+" else 0)


def test_an_entry_that_no_store_reaches_is_shared_though_its_neighbour_is_written():
    with popxl.Ir(2).main_graph as main, popxl.in_sequence():
        buffer = popxl.remote_buffer((3,), popxl.float32, 2)
        frozen, trained = (popxl.remote_variable(numbered(3), buffer, entry) for entry in range(2))
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 0) + ops.remote_load(buffer, 1))
    with popxl.Session(main.ir) as session:
        session.run()
        hosts = peek_variables(session, [frozen, trained])
        assert [np.shares_memory(host, device_arrays(session, w)[1]) for w, host in hosts.items()] == [
            True,
            False,
        ]
        session.write_variable_data(frozen, np.ones(3, np.float32))
        session.run()
    assert session.get_tensor_data(trained).tolist() == [1, 3, 5]


@measures_memory
@pytest.mark.parametrize("groups", [1, 2])
def test_the_host_copy_of_a_written_variable_waits_on_disk(monkeypatch, groups):
    monkeypatch.setattr("popxl.session.weights.LEAST_ON_DISK", 0)
    data = numbered(groups, 3 * MB // 4 + 5).squeeze()
    data[..., MB // 8 :] = 0
    with popxl.Ir(groups).main_graph as main:
        w = popxl.variable(data, replica_grouping=main.ir.replica_grouping(group_size=1))
        w += 1
    session = popxl.Session(main.ir)
    view = session.get_tensor_data(w)
    with session:
        session.run()
        assert pages.private_share(view.ravel()[: MB // 2]) < 0.01
        assert_array_equal(view, data)
        session.weights_from_host()
        session.run(), session.run()
        session.weights_to_host()
        assert pages.private_share(view) < 0.01
        assert_array_equal(view, data + 2)
        view[..., 5000] = data[..., 5000] = -1
        view -= 2 * (view > 0)
        session.weights_from_host()
        session.run()
    assert_array_equal(view, data + 1)


@measures_memory
@unsanitized
def test_streaming_a_mapped_model_leaves_it_on_disk(ordered_ir, tmp_path, monkeypatch):
    monkeypatch.setattr("popxl.session.weights._MOST_COPIED_FILES", 0)
    file = mapped(tmp_path, np.ones((16, MB // 2), np.float32), "r")
    buffer, total = popxl.remote_buffer(file.shape[1:], popxl.float32, len(file)), 0
    for entry, layer in enumerate(file):
        popxl.remote_variable(layer, buffer, entry)
        total = ops.sum(ops.remote_load(buffer, entry)) + total
    sink, before = store(total), resident()
    with popxl.Session(ordered_ir) as session:
        assert session.run()[sink] == file.size
        assert sum(piece.sum() for piece in in_pieces(file)) == file.size
        assert resident() - before < file.nbytes / 4


@measures_memory
@unsanitized
def test_replicas_that_take_turns_share_their_temporaries():
    with popxl.Ir(32).main_graph as main:
        x = ops.cast(ops.replication_index(), popxl.float32)
        for _ in range(2):
            x = (
                ops.collectives.replicated_all_gather(ops.max(ops.cumsum(ops.broadcast_to(x, (MB // 4,)))))[1]
                + x
            )
        sink = store(x)
    with popxl.Session(main.ir) as session:
        before = resident()
        assert session.run()[sink][0] == pytest.approx((MB // 4) ** 2, rel=1e-4)
        assert resident() - before < (4 + min(os.cpu_count(), 32)) * MB


def test_a_replica_keeps_its_temporaries_while_it_waits_to_commit():
    def reduced(x):
        ir = popxl.gir()
        is_large = ir.create_graph(lambda x: ops.greater(x, popxl.constant(1.0)), x)
        return ops.while_loop(is_large, ir.create_graph(lambda x: x - 8, x), x)[0]

    with popxl.Ir(5).main_graph as main, popxl.in_sequence():
        total = popxl.variable(np.zeros(2, np.float32), retrieval_mode="all_replicas")
        starts = ops.cast(ops.replication_index(), popxl.float32) + np.float32([9, 2])
        total += tiles.map(reduced, tiles.put(starts, [0, 1])).tensor
    with popxl.Session(main.ir) as session:
        session.run()
    assert session.get_tensor_data(total).tolist() == [[1, -6], [-6, -5], [-5, -4], [-4, -3], [-3, -2]]


@measures_memory
@unsanitized
@pytest.mark.parametrize("has_disk", [True, False])
def test_a_large_undo_log_is_in_a_file_of_each_process(tmp_path, monkeypatch, has_disk):
    def files():
        links = (Path(entry.path).resolve() for entry in os.scandir("/proc/self/fd"))
        return {link.name for link in links if link.parent == tmp_path}

    def check(replica, total):
        if total > 4:
            raise KeyError

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_disk else tmp_path / "missing"))
    with popxl.Ir(2).main_graph as main, popxl.in_sequence():
        starts = numbered(2, 2 * MB) % 1000
        w = popxl.variable(starts, replica_grouping=main.ir.replica_grouping(group_size=1))
        w += 2
        popxl.call_host(check, [w[0]], ops.equal(ops.replication_index(), popxl.constant(0)))
    with popxl.Session(main.ir) as session:
        before = resident()
        session.run(), session.run()
        assert (resident() - before < starts.nbytes / 2) == has_disk == len(opened := files())
        with monkeypatch.context() as forked:
            forked.setattr(os, "getpid", lambda: -1)
            monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
            with pytest.raises(KeyError):
                session.run()
            assert not files() & opened
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_disk else tmp_path / "missing"))
        with pytest.raises(KeyError):
            session.run()
    assert_array_equal(session.get_tensor_data(w), starts + 4)
    assert not files() and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "dtype", [popxl.float32, popxl.float16, popxl.bfloat16, popxl.int32, popxl.float8_143]
)
def test_large_data_is_converted_in_pieces_as_small_data_is_whole(ir, monkeypatch, dtype):
    monkeypatch.setattr(pages, "PIECE_BYTES", 1 << 16)
    data = (np.arange(5 * 3 * 9001) % 13).astype(np.float64).reshape(5, 3, -1).transpose(1, 2, 0)[::-1]
    kept = popxl.variable(data, dtype).host_copy.array
    assert kept.tobytes() == popxl.utils.to_numpy(data, dtype).tobytes()
    data[2, 9000, 1] = 1e300
    if dtype is popxl.int32:
        with pytest.raises(ValueError, match=r"position \(2, 9000, 1\)"):
            popxl.constant(data, dtype)
    elif dtype is not popxl.float8_143:
        with pytest.warns(RuntimeWarning, match=r"position \(2, 9000, 1\)"):
            popxl.constant(data, dtype)


@measures_memory
def test_giving_pages_back_keeps_private_edits():
    twin = file_backing.twin_of(original := pages.copy_of(numbered(MB // 4)))
    twin[70000] = -1
    assert twin.sum() < original.sum()
    pages.release_pages(twin), pages.release_pages(original)
    assert (twin[70000], original[70000], pages.private_share(original)) == (-1, 70000, 0)
