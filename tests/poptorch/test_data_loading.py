"""DataLoader and AsynchronousDataAccessor, against torch's own loader."""

import collections
import copy
import dataclasses
import itertools
import multiprocessing
import pickle
import signal
import threading
import weakref

import pytest
import torch

import poptorch
from poptorch import AsynchronousDataAccessor, DataLoader, DataLoaderMode
from poptorch.data import accessor as accessor_module
from poptorch.data import epochs

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")

Pair = collections.namedtuple("Pair", "x name")
MODES = [
    {},
    {"mode": DataLoaderMode.Async},
    {"mode": DataLoaderMode.AsyncRebatched},
    {"mode": DataLoaderMode.AsyncRebatched, "rebatched_worker_size": 5},
]


class Stream(torch.utils.data.IterableDataset):
    """The numbers below `size`, dealt out to the workers. It counts what it has given."""

    def __init__(self, size, fails_at=None):
        self.size, self.fails_at, self.given = size, fails_at, threading.Semaphore(0)

    def __len__(self):
        return self.size

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for n in range(worker.id, self.size, worker.num_workers) if worker else range(self.size):
            if n == self.fails_at:
                raise KeyError("bad sample")
            self.given.release()
            yield torch.tensor(n)

    def gives(self, count):
        return all(self.given.acquire(timeout=30) for _ in range(count))


def loading_threads():
    return [thread for thread in threading.enumerate() if thread.name == "poptorch-loader"]


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = {*loading_threads(), *multiprocessing.active_children()}
    yield
    assert {*loading_threads(), *multiprocessing.active_children()} <= before


def options(process=0, processes=1):
    """Six micro-batches a call."""
    made = poptorch.Options().deviceIterations(3).replicationFactor(4)
    made.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    made.Distributed.configureProcessId(process, processes)
    return made


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(("shuffle", "drop_last"), [(False, True), (True, False), (True, True)])
def test_every_mode_gives_the_batches_of_torch(mode, shuffle, drop_last, caplog):
    dataset = [{"id": n, "pair": Pair(torch.full([2], n), f"s{n}")} for n in range(29)]
    ours = DataLoader(options(), dataset, 2, shuffle, drop_last=drop_last, **mode)
    theirs = torch.utils.data.DataLoader(dataset, 12, shuffle, drop_last=drop_last)
    seen = []
    for loader in (ours, theirs):
        torch.manual_seed(1)
        seen.append([repr(batch) for _ in range(3) for batch in loader])
    assert seen[0] == seen[1]
    assert (len(ours), ours.batch_size, ours.combinedBatchSize) == (len(theirs), 12, 12)
    assert ("drop_last=False" in caplog.text) != drop_last
    assert ours.dataset is dataset
    with pytest.raises(AttributeError, match="frozen"):
        ours.options.deviceIterations(1)


def test_no_batching_and_batch_samplers():
    for mode in MODES[:3]:
        assert lists(DataLoader(options(), torch.arange(3), None, **mode)) == [0, 1, 2]
        pairs = [[n, n + 20] for n in range(7)]
        whole = [n for pair in pairs[:6] for n in pair]
        for drop_last, wanted in (True, [whole]), (False, [whole, [6, 26]]):
            loader = DataLoader(options(), range(30), batch_sampler=pairs, drop_last=drop_last, **mode)
            assert (lists(loader), len(loader)) == (wanted, len(wanted))


@pytest.mark.parametrize(
    ("error", "text", "processes", "keywords"),
    [
        (poptorch.Error, "excludes", 1, {"batch_sampler": [[0]], "batch_size": 2}),
        (poptorch.Error, "excludes", 1, {"batch_sampler": [[0]], "shuffle": True}),
        (poptorch.Error, "several processes", 2, {"batch_sampler": [[0]]}),
        (AssertionError, "randomSeed", 2, {"shuffle": True}),
        (AssertionError, "batch_size=None", 2, {"batch_size": None}),
        (AssertionError, "iterable", 2, {"dataset": Stream(3)}),
        (AssertionError, "from 1 to", 1, {**MODES[2], "rebatched_worker_size": 7}),
        (AssertionError, "DataLoaderMode", 1, {"mode": "async"}),
        (ValueError, "at least 1", 1, {"batch_size": 0}),
    ],
)
def test_bad_arguments(error, text, processes, keywords):
    with pytest.raises(error, match=text):
        DataLoader(options(0, processes), **{"dataset": range(30), **keywords})


def test_processes_share_the_dataset():
    def epoch(loader):
        return [n for batch in lists(loader) for n in batch]

    def loaders(**keywords):
        return [DataLoader(options(n, 3).randomSeed(5), range(41), **keywords) for n in range(3)]

    assert [*map(epoch, loaders())] == [[*range(n, n + 12)] for n in (0, 12, 24)]
    assert [*map(epoch, loaders(drop_last=False))] == [[*range(14)], [*range(14, 28)], [*range(28, 41)]]
    assert epoch(loaders(auto_distributed_partitioning=False)[2]) == [*range(36)]
    assert epoch(loaders(sampler=range(40, -1, -1))[1]) == [*range(28, 16, -1)]
    shuffled = loaders(shuffle=True, drop_last=False)
    shuffled[1] = loaders(shuffle=True, drop_last=False, **MODES[3])[1]
    first, second = ([n for loader in shuffled for n in epoch(loader)] for _ in range(2))
    assert sorted(first) == sorted(second) == [*range(41)]
    assert set(first[:14]) != set(second[:14])


def test_set_epoch_overrules_what_was_read_ahead():
    sampler = torch.utils.data.DistributedSampler(range(12), num_replicas=1, rank=0)
    loader = DataLoader(options(), range(12), 2, sampler=sampler, **MODES[1])
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert lists(loader) == [list(sampler)]


def test_workers_persist_lose_one_remainder_and_end_with_the_loader():
    loader = DataLoader(options(), Stream(22), num_workers=2, mode=DataLoaderMode.AsyncRebatched)
    next(iter(loader))
    workers = set(multiprocessing.active_children())
    batches = lists(loader)
    assert [*map(len, batches)] == [6] * len(loader) == [6] * 3  # each worker alone has one full batch
    assert len({n for batch in batches for n in batch}) == 18
    assert set(multiprocessing.active_children()) == workers
    alive = weakref.ref(loader)
    del loader
    assert alive() is None


def test_a_failure_is_chained_after_the_good_batches_and_ends_the_workers():
    before = set(multiprocessing.active_children())
    loader = DataLoader(options(), Stream(20, fails_at=7), num_workers=1, mode=DataLoaderMode.Async)
    batches = iter(loader)
    assert next(batches).tolist() == [*range(6)]
    with pytest.raises(poptorch.Error, match="bad sample") as caught:
        next(batches)
    assert isinstance(caught.value.__cause__, KeyError)
    assert set(multiprocessing.active_children()) == before
    assert not list(batches)


def test_loaders_can_be_copied_subclassed_and_edited():
    class Doubled(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert lists(Doubled(options(), range(6), **MODES[1])) == [[0, 2, 4, 6, 8, 10]]
    loader = DataLoader(options(), range(13), **MODES[3])
    batches = iter(loader)
    first = next(batches).tolist()
    for other in copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert lists(other) == [first, [*range(6, 12)]]
    assert lists(batches) == [[*range(6, 12)]]
    edited = DataLoader(options(), range(6), **MODES[1])
    edited.collate_fn = sum
    assert list(edited) == [15]


def test_epochs_restart_and_batches_stay_valid():
    class Reusing:
        def __iter__(self):
            buffer = torch.zeros(())
            return ({"x": (buffer.fill_(n), "text")} for n in range(5))

    accessor = AsynchronousDataAccessor(Reusing(), buffer_size=2)
    wanted = [{"x": (n, "text")} for n in range(5)]
    assert next(accessor) == wanted[0]
    batches = iter(accessor)
    assert [*itertools.islice(batches, 2), *batches] == wanted
    assert not list(batches)
    accessor.terminate()
    accessor.terminate()
    assert not loading_threads()
    assert list(accessor) == wanted
    accessor_module._terminate_all()
    assert not loading_threads()


def test_how_far_it_reads_ahead():
    lazy, early, once = Stream(9), Stream(9), Stream(9)
    accessors = [
        AsynchronousDataAccessor(lazy),
        AsynchronousDataAccessor(early, buffer_size=2, early_preload=True),
        AsynchronousDataAccessor(once, load_indefinitely=False),
    ]
    assert not lazy.given.acquire(blocking=False)
    assert lists(accessors[0]) == lists(accessors[2]) == [*range(len(accessors[0]))]
    assert lazy.gives(9 + 3) and early.gives(2) and once.gives(9)
    accessors.clear()
    assert not any(stream.given.acquire(blocking=False) for stream in (lazy, early, once))


def test_regrouping_any_structure():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        values: object
        note: object = None

    source = [Batch(collections.UserDict(x=torch.arange(a, b).numpy())) for a, b in ((0, 1), (1, 8), (8, 10))]
    batches = list(AsynchronousDataAccessor(source, rebatched_size=3))
    assert lists(batch.values.data["x"] for batch in batches) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    whole = AsynchronousDataAccessor(torch.utils.data.DataLoader(range(5), 2), rebatched_size=4)
    assert (lists(whole), len(whole)) == ([[0, 1, 2, 3], [4]], 2)
    with pytest.raises(poptorch.Error, match=r"one length on axis 0, but has \[1, 2\]"):
        list(AsynchronousDataAccessor([(torch.ones(1), torch.ones(2))], rebatched_size=2))


def test_bad_sources():
    with pytest.raises(poptorch.Error, match="empty"):
        list(AsynchronousDataAccessor([]))
    with pytest.raises(poptorch.Error, match="already asynchronous"):
        AsynchronousDataAccessor(DataLoader(options(), range(6), **MODES[1]))
    for keywords in {"rebatched_size": 1}, {"buffer_size": 0}:
        with pytest.raises(AssertionError, match=next(iter(keywords))):
            AsynchronousDataAccessor([1], **keywords)


def test_a_stuck_source_can_be_interrupted_and_left(monkeypatch, caplog):
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def stuck():
        is_waiting.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_go_on.wait()
        yield 1

    monkeypatch.setattr(epochs, "PATIENCE", 0.01)
    accessor = AsynchronousDataAccessor(stuck(), early_preload=True)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        is_waiting.set()
        next(accessor)
    signal.signal(signal.SIGINT, handler)
    (thread,) = loading_threads()
    accessor.terminate()
    assert "still busy" in caplog.text
    may_go_on.set()
    thread.join()
