"""The stages of a compilation, in order."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection

from popxl import dtypes
from popxl._base.collector import collector_paused
from popxl._ir import DeviceToHostStream, HostToDeviceStream, Ir, Tensor, TensorSpec
from popxl._ir.graph import callees_first
from popxl._ir.streams import streams_of
from popxl.compiler.check import check_graph, check_variables
from popxl.compiler.counters import with_trip_counters
from popxl.compiler.hazards import check_unambiguous
from popxl.compiler.kernel_counts import Weigh, with_kernel_counters
from popxl.compiler.legalise import Legaliser
from popxl.compiler.lost_writes import check_lost_writes
from popxl.compiler.lower import Lowering
from popxl.compiler.numerics import Numerics, check_options_act
from popxl.compiler.options import CompilationOptions
from popxl.compiler.partials import compute_tiles
from popxl.compiler.passes import simplify
from popxl.compiler.program import Program, rewrite_functions
from popxl.compiler.remote_memory import remote_tables, tables_to_lend, with_local_tables
from popxl.compiler.rounding import with_noise_keys, with_run_key
from popxl.compiler.target import OpQuery, Unsupported
from popxl.hardware.chips import Chip
from popxl.ops.index_checks import AllowedBits, any_outside
from popxl.ops.remote import ENTRY_TRANSFERS

_INDEX_CHECK = OpQuery(
    any_outside.kind,
    {"allowed": AllowedBits(0, 0, 0)},
    {"t": TensorSpec((1,), dtypes.int32)},
    (TensorSpec((), dtypes.bool),),
)


@collector_paused()
def compile(ir: Ir, options: CompilationOptions | None = None) -> Program:
    """Check an Ir and take a snapshot of it as a Program. It reads no variable's data, and changes nothing.

    With a back end in `options`, the ops that it declines are decomposed. Without one, all stay whole.
    """
    options = options or CompilationOptions()
    graphs = callees_first(ir.main_graph)
    check_variables(ir)
    numerics = Numerics.of(ir.options)
    check_options_act(graphs, numerics)
    ipus = 1
    for graph in graphs:
        ipus = max(ipus, check_graph(graph))
        if ir.options.enableInplaceAmbiguityChecking:
            check_unambiguous(graph)
    check_lost_writes(graphs)
    lowering = Lowering(options)
    main = lowering.lower(ir.main_graph).function
    program = Program(
        main,
        lowering.variables,
        tuple(streams_of(graphs, HostToDeviceStream)),
        tuple(streams_of(graphs, DeviceToHostStream)),
        ir.instance_replicas,
        ipus,
        copy.deepcopy(ir.options),
        numerics,
        lowered_main=main,
        remote_buffers=remote_tables(graphs),
    )
    return program if options.backend is None else legalise(program, ir, options)


def with_probes(
    program: Program, ir: Ir, options: CompilationOptions, watched: Collection[Tensor]
) -> Program:
    """A Program of `ir` whose ops are whole, lowered again with a probe for each of these tensors."""
    lowering = Lowering(options, watched)
    main = lowering.lower(ir.main_graph).function
    return dataclasses.replace(program, main=main, lowered_main=main, variables=lowering.variables)


def legalise(program: Program, ir: Ir, options: CompilationOptions, weigh: Weigh | None = None) -> Program:
    """A Program of `ir` with only instructions that the back end of `options` accepts.

    With `weigh`, it also has counters, for the trips of its loops and for the branches of its kernels.
    """
    assert options.backend is not None
    is_checked = program.index_checks or not isinstance(options.backend.cost(_INDEX_CHECK), Unsupported)
    numerics = Numerics() if options.backend.has_chip_arithmetic else program.numerics
    tiles = compute_tiles(Chip(), program.options, program.numerics)
    legaliser = Legaliser(ir, options, program.index_checks if is_checked else None, numerics, tiles)
    if weigh:
        program = with_kernel_counters(program, ir, Lowering(options), legaliser.declines, weigh)
    transfers = (i for function in program.functions for i in function.body if i.kind in ENTRY_TRANSFERS)
    lacks_remote_memory = program.remote_buffers and any(map(legaliser.declines, transfers))
    lends = lacks_remote_memory and options.backend.borrows_entries and options.enables("share_weights")
    lent = tables_to_lend(program, ir) if lends else ()
    main = with_local_tables(program, lent) if lacks_remote_memory else program.main
    main = rewrite_functions(
        main, lambda body: simplify(legaliser.decompose(legaliser.without_declined_puts(body)), options)
    )
    legal = dataclasses.replace(program, main=main)
    legal = with_trip_counters(legal, ir) if weigh else legal  # only now do those in custom ops show
    if program.numerics.stochastic_rounding:
        legal = (with_run_key if options.backend.has_chip_arithmetic else with_noise_keys)(legal, ir)
    legaliser.verify(legal.main)
    return legal
