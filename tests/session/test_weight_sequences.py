"""Random sequences of what a user can do with weights, against a model that keeps the host and each device apart.

`python -m tests.session.test_weight_sequences SEEDS` runs more of them, on sizes that need no patched threshold.
"""

import logging
import os
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.extending import HandedOver, edit_variable, peek_variables
from popxl.session.session import connection_of
from popxl.session.state import Newest
from tests.building import store

WIDTH = 8
SOURCES = ("array", "handed over", "deferred", "r", "r, with a writer", "r+", "c")


@dataclass(eq=False)
class Weight:
    """A variable, and what the model expects of it. Values have an axis of groups."""

    variable: popxl.Tensor
    source: str
    host: np.ndarray
    writer: np.ndarray | None  # an edit of it is an edit of the host copy
    devices: dict = field(default_factory=dict)
    views: list = field(default_factory=list)

    def shaped(self, values):
        return values.reshape(self.variable.shape_on_host)


class Trial:
    """Two Sessions of one Ir. The second is made after more ops, and so writes some weights that the first reads."""

    def __init__(self, seed, folder, rows):
        self.random, self.folder, self.rows = random.Random(seed), folder, rows
        self.replicas = self.random.choice([1, 2, 4])
        self.ir, self.reads, self.handed, self.fails = popxl.Ir(self.replicas), [], [], False
        self.sessions, self.updates, counts = [], {}, Counter()
        with self.ir.main_graph, popxl.in_sequence():
            made = dict(self.make(number) for number in range(5))
            for _ in range(2):
                for weight, update in made.items():
                    if not weight.variable.host_copy.is_read_only and self.random.random() < 0.3:
                        update()
                        counts[weight] += 1
                popxl.call_host(self.fail_if_asked, [])
                self.sessions.append(session := popxl.Session(self.ir))
                self.updates[session] = dict(counts)
        self.weights = list(made)

    def fail_if_asked(self, replica):
        if self.fails:
            raise KeyError

    def values(self, shape):
        """Small integers, so that sums are exact, with a run of zeros."""
        values = (np.arange(np.prod(shape), dtype=np.int32) + self.random.randrange(99)) % 61
        values[slice(*sorted(self.random.choices(range(values.size), k=2)))] = 0
        return values.astype(np.float32).reshape(shape)

    def make(self, number):
        choose = self.random.choice
        source, place = (
            choose(SOURCES),
            choose(["chip", "remote", "sharded" if self.replicas > 1 else "chip"]),
        )
        group_size = choose([size for size in (1, 2, 4) if size <= self.replicas])
        grouping, shape = self.ir.replica_grouping(group_size=group_size), (choose(self.rows), WIDTH)
        host, writer = self.values((grouping.num_groups, *shape)), None
        data = given = host.copy() if grouping.num_groups > 1 else host[0].copy()
        if source == "handed over":
            data = HandedOver(given)
            self.handed.append((given, given.copy()))
        elif source == "deferred":
            data = popxl.DeferredData(given.shape, popxl.float32, given.copy)
        elif source != "array":
            path, offset = self.folder / str(number), choose([0, 12, 4100])
            path.write_bytes(bytes(offset) + given.tobytes())
            data = np.memmap(path, np.float32, source.split(",")[0], offset, given.shape)
            writer = None if source == "r" else data
            if source == "r, with a writer":
                writer = (
                    np.memmap(path, np.float32, "r+", offset, given.shape)
                    if sys.platform == "linux"
                    else None
                )
        if place == "chip":
            value = variable = popxl.variable(data, replica_grouping=grouping)
        elif place == "remote":
            buffer = popxl.remote_buffer(shape, popxl.float32, 2)
            variable = popxl.remote_variable(data, buffer, 1, replica_grouping=grouping)
            value = ops.remote_load(buffer, 1)
        else:
            buffer = popxl.replica_sharded_buffer(given.shape, popxl.float32, grouping, entries=2)
            variable = popxl.remote_replica_sharded_variable(data, buffer, 1, replica_grouping=grouping)
            shards = ops.collectives.replicated_all_gather(ops.remote_load(buffer, 1), group=grouping)
            value = shards.reshape(shape)
        if source == "array":
            given += 1
        weight = Weight(variable, source, host, writer)
        # The product is there to be given a packed copy.
        self.reads.append((weight, store(value), store(popxl.constant(np.tri(WIDTH)) @ value.T)))

        def update():
            if place == "chip":
                ops.add_(variable, popxl.constant(1.0))
            else:
                ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + 1)

        return weight, update

    def note_fetch(self, session):
        """Call this before anything that fetches if the device is ahead."""
        if connection_of(session).state.newest is Newest.DEVICE:
            for weight in self.updates[session]:
                weight.host[...] = weight.devices[session]

    def note_send(self, session, weights):
        for weight in weights:
            weight.devices[session] = weight.host.copy()

    def enter_or_leave(self, session, _):
        if session.is_attached:
            self.note_fetch(session)
            session.__exit__()
        else:
            session.__enter__()
            self.note_send(session, self.weights)

    def run(self, session, _):
        if not session.is_attached:
            self.enter_or_leave(session, None)
        outputs = session.run()
        for weight, whole, product in self.reads:
            expected = weight.devices[session][weight.variable.replica_grouping.assignment]
            assert (outputs[whole] == expected).all(), weight.source
            assert (outputs[product] == expected.cumsum(-1).swapaxes(1, 2)).all(), weight.source
        for weight, count in self.updates[session].items():
            weight.devices[session] += count

    def run_and_fail(self, session, _):
        if session.is_attached:
            self.fails = True
            with pytest.raises(KeyError):
                session.run()
            self.fails = False

    def from_host(self, session, _):
        if session.is_attached:
            session.weights_from_host()
            self.note_send(session, self.weights)

    def to_host(self, session, _):
        if session.is_attached:
            session.weights_to_host()
            for weight in self.weights:
                if not weight.variable.host_copy.is_read_only:
                    weight.host[...] = weight.devices[session]

    def get(self, session, weight):
        self.note_fetch(session)
        weight.views.append(session.get_tensor_data(weight.variable)[...])

    def peek(self, session, weight):
        self.note_fetch(session)
        assert (peek_variables(session, [weight.variable])[weight.variable] == weight.host).all()

    def drop_views(self, _, weight):
        weight.views.clear()

    def edit_view(self, _, weight):
        targets = [
            view for view in (*weight.views, weight.writer) if view is not None and view.flags.writeable
        ]
        if targets:
            part, value = self.part(weight), self.random.randrange(99)
            self.random.choice(targets)[part] = weight.host[part] = value

    def part(self, weight):
        return ..., slice(*sorted(self.random.choices(range(weight.host.shape[1] + 1), k=2))), slice(None)

    def write(self, session, weight):
        if weight.variable.host_copy.is_read_only:
            return
        how, data = self.random.randrange(4), weight.shaped(self.values(weight.host.shape))
        if how == 0:
            self.peek(session, weight)  # deferred data that was never made would start as zeros
            part = self.part(weight)
            edit_variable(session, weight.variable, lambda array: array[part].fill(3))
            weight.host[part] = 3
        elif how == 1 and weight.views:
            session.write_variable_data(weight.variable, weight.views[0][..., ::-1, :])
            weight.host[...] = weight.host[:, ::-1].copy()
        elif how == 2:
            session.write_variable_data(weight.variable, HandedOver(data))
            self.handed = [*self.handed[-4:], (data, data.copy())]
            weight.host[...] = data
        else:
            session.write_variable_data(weight.variable, data)
            weight.host[...] = data
            data += 1
        self.note_send(session, [weight])

    def play(self, steps):
        often = [self.run, self.get, self.edit_view, self.write, self.drop_views]
        actions = [
            *often,
            *often,
            self.enter_or_leave,
            self.run_and_fail,
            self.from_host,
            self.to_host,
            self.peek,
        ]
        for _ in range(steps):
            action, weight = self.random.choice(actions), self.random.choice(self.weights)
            action(self.random.choice(self.sessions), weight)
            for each in self.weights:
                for view in (*each.views[:1], *each.views[1:][-1:], each.writer):
                    assert view is None or (view == each.host).all(), (action.__name__, each.source)
                view = None
        assert all((given == original).all() for given, original in self.handed)
        for session in self.sessions:
            if session.is_attached:
                session.__exit__()


@pytest.mark.parametrize("seed", range(6))
def test_the_host_copy_and_the_device_behave_as_two(seed, tmp_path, monkeypatch):
    for module, names, size in [
        ("_base.pages", ["PAGED_BYTES", "PIECE_BYTES"], 1 << 14),
        ("_base.file_backing", ["PIECE_BYTES"], 1 << 14),
        ("session.spans", ["_STEP_BYTES"], 1 << 15),
        ("session.weights", ["LEAST_ON_DISK", "_MOST_COPIED_FILES"], 1),
        ("backends.cpu.executable", ["LEAST_ON_DISK"], 1),
    ]:
        for name in names:
            monkeypatch.setattr(f"popxl.{module}.{name}", size)
    if seed % 4 == 3:  # a disk that is sometimes full
        write, luck = os.pwrite, random.Random(seed)
        monkeypatch.setattr(os, "pwrite", lambda *args: write(*args) if luck.random() < 0.8 else 0)
    Trial(seed, tmp_path, rows=[3, 700, 2101]).play(120)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for seed in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder:
            Trial(seed, Path(folder), rows=[3, 9001, 150001]).play(120)
