"""A chip's costs, asked for as a back end's are."""

from __future__ import annotations

from collections.abc import Sequence

from popxl import dtypes
from popxl._ir import Ir, SessionOptions
from popxl.compiler.kernels import lower_kernel
from popxl.compiler.legalise import Legaliser
from popxl.compiler.lower import Lowering
from popxl.compiler.numerics import Numerics
from popxl.compiler.options import CompilationOptions
from popxl.compiler.partials import compute_tiles
from popxl.compiler.program import Instruction, Program
from popxl.compiler.target import Backend, Executable, OpQuery, Unsupported
from popxl.dtype_sets import FLOAT8
from popxl.errors import UnsupportedOpError
from popxl.hardware.chips import Chip, as_chip, default_chip
from popxl.hardware.costs import Cost, PlanOptions, Tiles
from popxl.hardware.products import PRODUCTS, product_cost
from popxl.model import elementwise, links
from popxl.model.kernels import KERNELS
from popxl.model.tile_costs import price_on_tiles
from popxl.model.trips import Trips
from popxl.model.vertices import weights_of
from popxl.ops.tiles import check_tiles_exist, tile_map
from popxl.ops.transfers import call_host

_RULES = KERNELS | dict.fromkeys(PRODUCTS, product_cost)


def price(query: OpQuery, tiles: Tiles) -> Cost | None:
    """What an op that is no transfer costs on some tiles, or None if only its expansion can tell."""
    kind = query.definition
    if kind in _RULES:
        return _RULES[kind](query, tiles)
    if elementwise.is_elementwise(kind):
        return elementwise.fused([query], tiles)
    if kind in links.RING_PASSES:  # a collective that sends nothing
        return elementwise.as_copy(query, tiles)
    return Cost(sync=tiles.chip.sync_cycles) if kind is call_host.kind else None


class IpuCosts(Backend):
    """Prices ops in cycles of one IPU. It runs nothing.

    It declines float8 on a chip without it, and any composite that it has no kernel for. Compiling with it
    therefore leaves only ops that have a price. No chip has bfloat16, which is priced as float16.

    Args:
        chip: A `Chip` or its name.
        tiles: How many tiles do the work, if not all.
        matmul_partials: What float16 matmuls accumulate in, unless they name a type.
    """

    has_chip_arithmetic = runs_while_loops = True

    def __init__(
        self,
        chip: str | Chip = "gc200",
        *,
        tiles: int | None = None,
        matmul_partials: dtypes.dtype = dtypes.float32,
    ) -> None:
        self.chip = as_chip(chip)
        self.name = self.chip.name
        if tiles is not None and not 0 < tiles <= self.chip.tiles:
            raise ValueError(f"tiles must be from 1 to {self.chip.tiles}, not {tiles}")
        self.tiles = Tiles(self.chip, tiles or self.chip.tiles, PlanOptions(matmul_partials))

    def cost(self, query: OpQuery) -> float | Unsupported:
        """The op's cycles. A transfer includes its synchronisation."""
        inner = query.attributes["kernel"].used_dtypes if query.definition is tile_map.kind else ()
        if not self.chip.float8 and not FLOAT8.isdisjoint([*inner, *(spec.dtype for spec in query.specs)]):
            return Unsupported(f'the {self.name} has no float8 hardware. The "c600" has')
        if query.definition.on_tiles:
            io_tiles = self.chip.tiles - self.tiles.number
            check_tiles_exist(
                query.attributes["tiles"], self.tiles.number, io_tiles, f"on the {self.name}, the program"
            )
        if activity := links.activity_of(query):
            transfer = links.transfer(query, activity, self.tiles, ipus=1)
            return transfer.sync + transfer.cycles
        if query.definition is tile_map.kind:
            return 0  # it becomes a compute set, which has the price
        if query.definition.on_tiles:
            return price_on_tiles(query, self.tiles, Trips(), price).cost.cycles
        cost = price(query, self.tiles)
        return Unsupported("the IPU model has no kernel for it") if cost is None else cost.cycles

    def group_cost(self, queries: Sequence[OpQuery]) -> float | Unsupported:
        """The cycles of a chain of ops, in which elementwise neighbours of one shape share a kernel."""
        runs: list[list[OpQuery]] = []
        total = 0.0
        for query in queries:
            cost = self.cost(query)
            if isinstance(cost, Unsupported):
                return cost
            if runs and elementwise.can_fuse(runs[-1][-1], query):
                runs[-1].append(query)
            else:
                runs.append([query])
            total += 0 if elementwise.is_elementwise(query.definition) else cost
        fusable = [run for run in runs if elementwise.is_elementwise(run[0].definition)]
        return total + sum(elementwise.fused(run, self.tiles).cycles for run in fusable)

    def load(self, program: Program, options: CompilationOptions) -> Executable:
        """Refuse, because costs compute no values."""
        raise UnsupportedOpError('IpuCosts only prices ops. To run a program, use the device "ipu_model"')


def costs_under(options: SessionOptions, chip: Chip) -> IpuCosts:
    """The costs on the tiles that a program's options leave for compute."""
    costs = IpuCosts(chip)
    costs.tiles = compute_tiles(chip, options, Numerics.of(options))
    return costs


def cycles_by_count(ir: Ir, instruction: Instruction) -> tuple[float, ...]:
    """The weights by which a run finds a map's slowest tile. The chips' tiles are alike enough to share them."""
    kernel, costs = instruction.attributes["kernel"], costs_under(ir.options, Chip())
    options = CompilationOptions(backend=costs)
    lowered = lower_kernel(Lowering(options), instruction._replace(attributes={"kernel": kernel}))
    return weights_of(Legaliser(ir, options).legal_kernel(lowered.function), kernel, costs.tiles, price)


def cost_model(ir: Ir, chip: str | Chip | None = None) -> IpuCosts:
    """The costs on an Ir's compute tiles, under its options. The chip defaults as in `popxl.estimate`."""
    if not isinstance(ir, Ir):
        raise TypeError(f"cost_model needs an Ir, not {type(ir).__name__}")
    if chip is None:
        ops = (op for graph in ir.graphs for op in graph.ops)
        chip = default_chip({t.dtype for op in ops for t in (*op.inputs, *op.outputs)})
    return costs_under(ir.options, as_chip(chip))
