"""Completes the exchanges whose groups cross from one process to another."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from popxl.backends.collectives import EXCHANGES, disagreement, name_replicas, rendezvous_of
from popxl.compiler import Instruction, Program
from popxl.distributed.job import peers_holding
from popxl.distributed.peers import Message, Peers
from popxl.errors import UnsupportedOpError
from popxl.ops.collectives.primitives import all_gather_rows
from popxl.utils import Array

Memory = Callable[[int], tuple[Array, Array]]  # a waiting local replica's source and target, as flat bytes


class CrossProcessCollectives:
    """A Program's part in runs that all instances make together.

    Each instance runs until none of its replicas can go on. All then learn where every replica waits, and complete
    the groups that have arrived. Only bytes move, so the results are those of one process.
    """

    def __init__(self, program: Program, exchanges: Sequence[Instruction], peers: Peers) -> None:
        self._own, self._peers, self._exchanges = program.replica_indices, peers, exchanges
        # Op ids depend on what else a process has built, so instances name an exchange by its position.
        self._numbers = {rendezvous_of(exchange): number for number, exchange in enumerate(exchanges)}
        self._descriptions = [_described(exchange) for exchange in exchanges]
        self._fingerprint = hashlib.sha256(ascii(self._descriptions).encode()).digest()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a run, which ends when it has ended on every instance."""
        with self._peers.together():
            yield
            finished = [None] * len(self._own)
            while self._arrived_groups(finished):
                pass

    def complete(self, waiting: Sequence[Instruction | None], memory: Memory) -> list[int]:
        """Take part in one round, and return the local replicas whose targets it filled. There may be none."""
        routes, served, own = _Routes(), [], self._own
        for exchange, group in self._arrived_groups(waiting):
            here = {rank: memory(replica - own.start) for rank, replica in enumerate(group) if replica in own}
            if here:
                instances = [replica // len(own) for replica in group]
                if senders := exchange.attributes.get("senders"):
                    routes.add_permutation(instances, here, senders)
                elif exchange.kind is all_gather_rows.kind:
                    routes.add_gather(instances, here)
                else:
                    routes.add_all_to_all(instances, here)
                served += [group[rank] - own.start for rank in here]
        self._peers.transfer(routes.sends, routes.receives)
        for target, source in routes.copies:
            target[...] = source
        return served

    def _arrived_groups(
        self, waiting: Sequence[Instruction | None]
    ) -> list[tuple[Instruction, Sequence[int]]]:
        """The groups of the whole job that can go on. There are none only if all replicas have finished."""
        own = [None if exchange is None else self._numbers[rendezvous_of(exchange)] for exchange in waiting]
        first = next((number for number in own if number is not None), None)
        doing = "has finished a run" if first is None else f"waits at {self._descriptions[first]}"
        doing += f", in the program {self._fingerprint[:3].hex()}"
        stops = [number for numbers in self._peers.meet(self._fingerprint, doing, own) for number in numbers]
        numbers = sorted(set(stops) - {None})
        arrived = [
            (self._exchanges[number], group)
            for number in numbers
            for group in self._exchanges[number].attributes["group"].groups
            if all(stops[replica] == number for replica in group)
        ]
        if numbers and not arrived:
            stuck = [None if number is None else self._exchanges[number] for number in stops]
            raise self._peers.common(disagreement(stuck))
        return arrived


def cross_process_collectives(program: Program) -> CrossProcessCollectives | None:
    """None if every group lies within one process, so that runs need no MPI."""
    own = program.replica_indices
    if not program.options.enableDistributedReplicatedGraphs:
        return None
    found = {rendezvous_of(i): i for f in program.functions for i in f.body if i.kind in EXCHANGES}
    peers = peers_holding(own, program.options)
    for grouping, exchange in {exchange.attributes["group"]: exchange for exchange in found.values()}.items():
        for group in grouping.groups:
            if peers is not None and group[0] // len(own) != group[-1] // len(own):
                exchanges = sorted(found.values(), key=lambda i: i.origin.op_id)
                return CrossProcessCollectives(program, exchanges, peers)
            if 0 < sum(replica in own for replica in group) < len(group):
                raise UnsupportedOpError(
                    f"{exchange.origin} joins {name_replicas(group)}, but this process runs only "
                    f"{name_replicas(own)}, and no launcher has started the rest. Make the Ir with "
                    'replication="popdist", leave its replication factor alone, and use `popxl run`'
                )
    return None


def _described(exchange: Instruction) -> str:
    """A description that is the same on every instance, wherever each machine keeps the script."""
    origin, source, group = exchange.origin, exchange.operands[0], exchange.attributes["group"]
    senders = f", from {list(exchange.attributes['senders'])}" if "senders" in exchange.attributes else ""
    return (
        f"the {origin.kind} at {origin.source.short} "
        f"({source.dtype.name}{list(source.shape)}, groups of {group.group_size} with stride {group.stride}{senders})"
    )


class _Routes:
    """The messages and local copies of one round.

    Each method adds one group. `instances` has each member's instance, and `here` the local members' memory by rank.
    """

    def __init__(self) -> None:
        self.sends: list[Message] = []
        self.receives: list[Message] = []
        self.copies: list[tuple[Array, Array]] = []  # (target, source), made once the messages have arrived

    def add_gather(self, instances: list[int], here: dict[int, tuple[Array, Array]]) -> None:
        """A source goes once to each instance, whose first member passes it on."""
        first, *rest = (target for _, target in here.values())
        others = sorted({instance for rank, instance in enumerate(instances) if rank not in here})
        for rank, row in enumerate(_rows(first, len(instances))):
            if rank in here:
                self.sends += [(other, here[rank][0]) for other in others]
                self.copies.append((row, here[rank][0]))
            else:
                self.receives.append((instances[rank], row))
        self.copies += [(target, first) for target in rest]

    def add_all_to_all(self, instances: list[int], here: dict[int, tuple[Array, Array]]) -> None:
        """Messages are listed by sender, and then by receiver."""
        targets = {rank: _rows(target, len(instances)) for rank, (_, target) in here.items()}
        for sender, instance in enumerate(instances):
            if sender in here:
                sent = _rows(here[sender][0], len(instances))
                self.sends += [(instances[rank], row) for rank, row in enumerate(sent) if rank not in here]
                self.copies += [(rows[sender], sent[rank]) for rank, rows in targets.items()]
            else:
                self.receives += [(instance, rows[sender]) for rows in targets.values()]

    def add_permutation(
        self, instances: list[int], here: dict[int, tuple[Array, Array]], senders: Sequence[int]
    ) -> None:
        """Messages are listed by receiver."""
        for receiver, sender in enumerate(senders):
            if sender in here and receiver in here:
                self.copies.append((here[receiver][1], here[sender][0]))
            elif sender in here:
                self.sends.append((instances[receiver], here[sender][0]))
            elif receiver in here:
                self.receives.append((instances[sender], here[receiver][1]))


def _rows(flat: Array, count: int) -> Array:
    return flat.reshape(count, flat.size // count)  # -1 would fail for an empty array
