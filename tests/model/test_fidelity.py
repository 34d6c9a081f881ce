"""What decides the figures of whole models: fusion, transposes, lookups, code and rings."""

import pytest

import popxl
from popxl import ops
from tests.building import store
from tests.model.programs import MIB, estimate, keep, load, weight


def cycles_of(profile, *kinds):
    return sum(share.cycles for share in profile.by_op if share.name in kinds)


def transient_bytes(profile):
    return profile.ipus[0].peak_bytes - profile.ipus[0].always_live_bytes


def test_a_chain_of_elementwise_ops_stores_nothing_between_them():
    def build(watched):
        wide = ops.cast(load(MIB), popxl.float32)
        scaled = wide * load(1, dtype=popxl.float32)
        store(ops.cast(scaled, popxl.float16))
        for t in (wide, scaled) if watched else ():
            store(ops.sum(t))

    fused, apart = (estimate(lambda watched=watched: build(watched)) for watched in (False, True))
    assert transient_bytes(fused) == pytest.approx(2 * MIB, abs=8)
    assert transient_bytes(apart) >= 10 * MIB
    assert 0 < cycles_of(fused, "cast", "mul") < 0.5 * cycles_of(apart, "cast", "mul")


def test_an_op_is_not_fused_past_a_write_to_its_operand():
    def build(overwrite):
        x = load(MIB)
        wide = ops.cast(x, popxl.float32)
        store(ops.relu_(x) if overwrite else x)
        store(ops.cast(ops.exp(wide), popxl.float16))

    assert transient_bytes(estimate(lambda: build(False))) == 2 * MIB
    assert transient_bytes(estimate(lambda: build(True))) == 6 * MIB


def test_a_weight_is_laid_out_for_its_first_product_and_transposed_for_the_other_way_round():
    def twice(first, second):
        def build():
            w = weight(1024, 1024)
            for turned in (first, second):
                graph = popxl.gir().create_graph(
                    lambda x, w, turned=turned: x @ (w.T if turned else w), x := load(512, 1024), w
                )
                store(*ops.call(graph, x, w))

        return estimate(build)

    plain, turned, mixed = twice(False, False), twice(True, True), twice(False, True)
    assert plain.cycles == turned.cycles < mixed.cycles
    assert transient_bytes(mixed) - transient_bytes(plain) == 2 * MIB


def test_a_computed_operand_is_transposed_if_its_last_axis_is_not_the_summed_one():
    def product(turned):
        x = ops.relu(weight(512, 512))
        keep((x.T if turned else x) @ weight(512, 512))

    assert estimate(lambda: product(False)).cycles < estimate(lambda: product(True)).cycles


@pytest.mark.parametrize("width", [1, 64])
def test_a_lookup_grows_no_faster_than_its_table_and_its_indices_together(width):
    def gather(rows):
        profile = estimate(lambda: keep(ops.gather(weight(rows, width), weight(rows, dtype=popxl.int32))))
        return cycles_of(profile, "gather")

    assert 6 < gather(2**19) / gather(2**15) < 20


def test_a_lookup_in_a_table_too_large_to_copy_sends_every_index_to_most_tiles():
    indices = 4096
    profile = estimate(lambda: keep(ops.gather(weight(50_000, 768), weight(indices, dtype=popxl.int32))))
    assert transient_bytes(profile) > 1000 * indices * 8


def test_repeated_ops_share_their_kernels_and_with_outlining_most_of_their_code():
    def code(layers, **options):
        def build():
            x = load(512, 512)
            for _ in range(layers):
                x = ops.softmax(x @ weight(512, 512), 1)
            store(x)

        return estimate(build, **options).ipus[0].code_bytes

    assert code(1) == code(1, enableOutlining=True)
    assert code(1) < code(9, enableOutlining=True) < 0.6 * code(9) < 0.3 * 9 * code(1)


def test_rings_that_alternate_share_their_links():
    def cycles(stride):
        def build():
            ops.collectives.replicated_all_reduce_(
                weight(16 * MIB), group=popxl.gir().replica_grouping(stride, 4)
            )

        return estimate(build, replicas=32).cycles

    assert [cycles(2), cycles(8) / 4] == pytest.approx([cycles(1)] * 2, rel=0.01)
