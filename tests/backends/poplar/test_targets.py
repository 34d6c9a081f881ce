"""POPXL_POPLAR_TARGET, the cache of executables, prefetching, and the options that reach Poplar."""

import os
from pathlib import Path

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends.poplar import project
from popxl.backends.poplar.cache import Cache
from popxl.errors import DeviceError
from tests.backends.poplar.programs import accumulator
from tests.backends.poplar.test_cache import never, result
from tests.backends.poplar.test_export import code_of

pytestmark = pytest.mark.usefixtures("sdk")

# An entry named "key" whose executable is b"code".
STORED = (
    b"popxl build cache 1\n"
    + bytes.fromhex("c554603da594f5ae25c6028f452b2a5cc40f1c5a1d99f99f4de64d47f0219a9c")
    + b"popxl poplar executable 1\ncode"
)


def compilations(traffic):
    return sum(words[0] == "compiled" for words in traffic())


@pytest.mark.parametrize("target", ["ipu_model", "ipu_model:ipu21:4", "cpu"])
def test_poplars_own_devices_need_no_ipus_and_are_never_serialised(monkeypatch, traffic, target):
    monkeypatch.setenv("POPLAR_DOUBLE_IPUS", "0")
    monkeypatch.setenv("POPXL_POPLAR_TARGET", target)
    assert (result(), result(), compilations(traffic)) == ([2, 4, 6], [2, 4, 6], 2)


def test_compile_only_builds_and_then_says_that_it_cannot_run(monkeypatch, traffic):
    monkeypatch.setenv("POPLAR_DOUBLE_IPUS", "0")
    monkeypatch.setenv("POPXL_POPLAR_TARGET", "compile_only")
    session = popxl.Session(accumulator().ir, "ipu_hw")
    assert compilations(traffic) == 1
    with pytest.raises(DeviceError, match=r"compiled for 1 IPUs, but .*compile_only has no device"), session:
        pass


def test_a_target_that_cannot_be_had_is_named(monkeypatch):
    for target in ("model", "cpu:ipu2", "ipu_model:ipu2:0", "ipu_model:ipu2:x", "compile_only:ipu2:4"):
        monkeypatch.setenv("POPXL_POPLAR_TARGET", target)
        with pytest.raises(DeviceError, match=f"POPXL_POPLAR_TARGET must be .*, not {target}"):
            result()
    monkeypatch.delenv("POPLAR_SDK_ENABLED")
    monkeypatch.delenv("POPXL_REQUIRE_HW")
    with pytest.raises(RuntimeError, match="no Poplar SDK is enabled, and POPXL_POPLAR_TARGET"):
        result()


def test_an_executable_is_kept_for_its_target_options_and_environment(monkeypatch, traffic):
    def compiles(**options):
        p = accumulator()
        p.ir.options.engineOptions = options
        popxl.Session(p.ir, "ipu_hw")
        return compilations(traffic)

    assert (compiles(), compiles()) == (1, 0)
    assert (result(start=(0, 0, 0), factors=(5, 6, 7)), compilations(traffic)) == ([5, 6, 7], 0)
    assert [compiles(**{"target.hostSyncTimeout": value}) for value in ("0", "0", "9")] == [1, 0, 1]
    assert [compiles(**{"autoReport.all": "true"}) for _ in range(2)] == [1, 1]
    for name, value, expected in [
        ("POPLAR_LOG_LEVEL", "INFO", 0),
        ("POPLAR_TARGET_OPTIONS", "{}", 1),
        ("GCL_OPTIONS", "{}", 1),
        ("POPXL_POPLAR_TARGET", "compile_only", 1),
        ("POPXL_POPLAR_TARGET", "compile_only:ipu21", 1),
    ]:
        monkeypatch.setenv(name, value)
        assert (compiles(), compiles()) == (expected, 0), name


def test_an_executable_that_poplar_refuses_is_compiled_again(monkeypatch, traffic):
    keys, restore = [], Cache.restore_executable
    monkeypatch.setattr(
        Cache, "restore_executable", lambda c, key, *how: keys.append(key) or restore(c, key, *how)
    )
    result()
    restore(
        Cache(Path(os.environ["POPXL_CACHE_DIR"]) / "poplar"), keys[0], lambda _: False, lambda: b"foreign"
    )
    assert (result(), result(), compilations(traffic)) == ([2, 4, 6], [2, 4, 6], 2)


def test_a_stored_executable_opens_and_another_version_does_not(tmp_path):
    (tmp_path / "key").write_bytes(STORED)
    cache, restored = Cache(tmp_path), []
    cache.restore_executable("key", lambda code: not restored.append(code), never)
    cache.fetch("newer", lambda: b"popxl poplar executable 2\ncode")
    for _ in range(2):
        cache.restore_executable("newer", lambda code: not restored.append(code), lambda: b"again")
    assert restored == [b"code", b"again"]


def running_total(loads):
    ir = popxl.Ir()
    ir.num_host_transfers, ir.options.defaultBufferingDepth = 4, 3
    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
        ops.repeat(ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source) * 2)), loads)
    return ir, source, sink


def test_inputs_are_prefetched_but_never_from_an_earlier_run(traffic):
    ir, source, sink = running_total(2)
    with popxl.Session(ir, "ipu_hw", warn_unused_slots=False) as session:
        for first in (1, 11):
            assert session.run({source: np.int32(range(first, first + 4))})[sink][:2].tolist() == [
                2 * first,
                2 * first + 2,
            ]
    assert max(int(words[2]) for words in traffic() if words[0] == "prefetched") == 3


def test_an_input_that_depends_on_an_output_is_not_prefetched(traffic):
    (ir, source, sink), stored = running_total(4), []
    inputs, outputs = np.int32([1, 0, 0, 0]), np.zeros(4, np.int32)

    def feed_back(stream, replica):
        if stream is sink:
            stored.append(outputs[len(stored)])
        elif stored:
            inputs[len(stored)] = stored[-1]

    with popxl.Session(ir, "ipu_hw", on_transfer=feed_back) as session:
        session.run_with_outputs({source: inputs}, {sink: outputs})
    assert outputs.tolist() == [2, 4, 8, 16]
    assert "prefetched" not in [words[0] for words in traffic()]


def test_a_tensor_of_another_size_than_its_stream_is_refused(monkeypatch):
    monkeypatch.setattr(project, "nbytes_of", lambda spec: 3)
    with pytest.raises(DeviceError, match="host_load: the tensor has 12 bytes, but the host has 3"):
        result()


def test_options_reach_an_export_exactly(tmp_path):
    ir = popxl.Ir(replication=2)
    ir.options.engineOptions = {"autoReport.directory": 'a"/\n'}
    ir.options.gclOptions, ir.options.enablePrefetchDatastreams = {"method": "auto"}, False
    with ir.main_graph:
        x = ops.host_load(popxl.h2d_stream((), popxl.int32))
        ops.host_store(popxl.d2h_stream((), popxl.int32), ops.collectives.replicated_all_reduce(x))
    code = code_of(popxl.export_poplar(ir, tmp_path))
    assert r'{"autoReport.directory", "a\042\057\012", nullptr}' in code["sizes.h"]
    assert '{"method", "auto"}' in code["graphs_0.cpp"] and "m.gclOptions())" in code["graphs_0.cpp"]
    assert "enablePrefetch" not in code["graphs_0.cpp"]
