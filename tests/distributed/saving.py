"""`saving.py FOLDER`: two instances save and load in each way, and write what came back to FOLDER/N.json."""

import json
import sys
from pathlib import Path

import numpy as np

import popdist
import popxl
import popxl_addons as addons
from popxl import ops


def build(replication="popdist"):
    """A run adds each replica's index to what it holds."""
    ir = popxl.Ir(replication)
    with ir.main_graph, popxl.in_sequence():
        index, pairs = ops.cast(ops.replication_index(), popxl.float32), ir.replica_grouping(group_size=2)
        every = {"retrieval_mode": "all_replicas"}
        state = {
            "each": popxl.variable(0.0, **every),
            "each of a pair": popxl.variable([10.0, 20.0], replica_grouping=pairs, **every),
            "grouped": popxl.variable([30.0, 40.0], replica_grouping=pairs),
        }
        state["sharded"], shard = popxl.replica_sharded_variable(np.zeros(4, np.float32))
        for t in (state["each"], state["each of a pair"], state["grouped"], shard):
            t += index
        state["seed"], seed = addons.seed_variable(5)
        seed += 1
    return addons.TaskSession([], [], state, ir=ir)


def values_of(session):
    return {key: array.tolist() for key, array in session.get_named_tensors_data().to_dict().items()}


def after_a_run(load):
    with build() as session:
        load(session)
        session.run()
    return values_of(session)


def error_of(action):
    try:
        action()
    except (ValueError, popxl.errors.RunError) as error:
        return str(error)
    return "no error"


def main(folder):
    own = folder / f"own{popdist.getInstanceIndex()}"
    with build() as session:
        session.run()
        session.save_checkpoint(own)
        session.save_checkpoint(folder / "together")
        report = {"alone": error_of(lambda: popdist.execute_on_instances({0}, session.save_checkpoint, own))}
    popdist.execute_on_instances({0}, session.save_checkpoint, folder / "afterwards")
    popdist.execute_on_instances({0}, session.save_weights, folder / "weights.safetensors")
    for path in (own, folder / "together", folder / "afterwards", folder / "one process"):
        report[path.name.rstrip("01")] = after_a_run(lambda s, path=path: s.load_checkpoint(path, "error"))
    report["weights"] = after_a_run(lambda s: s.load_weights(folder / "weights.safetensors"))

    # Files with only the rows of the instance that saved them.
    (own / "rows/model").mkdir(parents=True)
    np.savez(own / "rows/model/each.npz", session.get_tensor_data(session.state.each))
    popdist.synchronize()
    report["own rows"] = after_a_run(lambda s: s.load_checkpoint(own / "rows", "none"))["each"]
    report["instance 0's rows"] = error_of(lambda: session.load_checkpoint(folder / "own0/rows", "none"))
    (folder / f"{popdist.getInstanceIndex()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
