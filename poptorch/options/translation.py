"""The options in popxl's terms."""

from __future__ import annotations

from typing import Any

import popxl
from poptorch.errors import Error, as_poptorch_errors
from poptorch.options.groups import TensorLocationSettings
from poptorch.options.top_level import Options
from popxl_addons.optimizers import Location
from popxl_addons.trainer.locations import Locations

# The `_Popart` keys that an Ir acts on under the same name.
_IR_KEYS = (
    "bufferingDepthMap",
    "cachePath",
    "convolutionOptions",
    "defaultBufferingDepth",
    "enableEngineCaching",
    "enableFloatingPointChecks",
    "enableOutlining",
    "enablePrefetchDatastreams",
    "enableStochasticRounding",
    "engineOptions",
    "gclOptions",
    "groupNormStridedChannelGrouping",
    "lstmOptions",
    "matmulOptions",
    "numIOTiles",
    "partialsTypeMatMuls",
    "portableRandomNumbers",
    "stochasticRoundingSeed",
)
_LOCATION_FIELDS = {
    "sharded": "useReplicatedTensorSharding",
    "load_on_io_tiles": "useIOTilesToLoad",
    "store_on_io_tiles": "useIOTilesToStore",
}


def _refuse_overrides(options: Options) -> None:
    """These keys would change results behind the back of the option that batches are cut by."""
    training = options.Training
    owned = {
        "accumulationFactor": (training.gradient_accumulation, "Training.gradientAccumulation"),
        "replicatedGraphCount": (options.replication_factor, "replicationFactor"),
        "accumulationAndReplicationReductionType": (
            training.accumulation_and_replication_reduction_type,
            "Training.accumulationAndReplicationReductionType",
        ),
    }
    for key, (value, setter) in owned.items():
        if (given := options._popart.options.get(key, value)) != value:
            raise Error(f"_Popart's {key} is {given!r}, but the options say {value!r}. Use {setter} instead")


def new_ir(options: Options) -> popxl.Ir:
    """An empty Ir with the options' replicas, processes, arithmetic and IO tiles."""
    _refuse_overrides(options)
    given, replicas, processes = options.toDict(), options.replication_factor, options.Distributed
    settings = {"enableOutlining": True} | {key: given[key] for key in _IR_KEYS if key in given}
    if processes.numProcesses > 1:
        settings["enableDistributedReplicatedGraphs"] = True
        settings["globalReplicationFactor"] = replicas * processes.numProcesses
        settings["globalReplicaOffset"] = replicas * processes.processId
    with as_poptorch_errors(TypeError, ValueError):
        ir = popxl.Ir(replicas)
        for key, value in settings.items():
            setattr(ir.options, key, value)
    return ir


def numbered_choice(options: Options, key: str, choices: tuple[Any, ...], default: Any = None) -> Any:
    """The choice that a `_Popart` key picks by its number, as `autoRecomputation` does."""
    if key not in options._popart.options:
        return default
    value = options._popart.options[key]
    if not hasattr(value, "__int__") or int(value) not in range(len(choices)):
        raise Error(f"_Popart's {key} must be a number from 0 to {len(choices) - 1}, not {value!r}")
    return choices[int(value)]


def locations(options: Options) -> Locations:
    """Where the trainer keeps each kind of tensor. Under phased execution, all but accumulators start off chip."""

    def location(kind: str) -> Location:
        is_off_chip = options._execution_strategy.is_phased and kind != "accumulator"
        settings = TensorLocationSettings().useOnChipStorage(not is_off_chip).toDict()
        settings |= getattr(options.TensorLocations, f"location_{kind}", {})
        return Location(
            off_chip=not settings["onChip"],
            min_elements_off_chip=settings["minElementsForOffChip"],
            min_elements_sharded=settings["minElementsForReplicatedTensorSharding"],
            **{field: bool(settings[key]) for field, key in _LOCATION_FIELDS.items()},
        )

    return Locations(
        weights=location("weight"),
        optimizer_state=location("optimizer"),
        accumulators=location("accumulator"),
        activations=location("activation"),
    )
