"""Carries buckets of weights to engines that have devices of their own, by broadcast."""

import contextlib
import math
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.system.concurrency import together
from slimerl.types.engine import SHARED_GROUP
from slimerl.types.errors import EngineRefused, EngineUnavailable, log
from slimerl.types.trainer import Portion, Ranks, TensorInfo, TrainerRank
from slimerl.update_weight.recipients import Recipients
from slimerl.update_weight.streaming import Outlet, Stream

# A group costs the trainer one copy of the model, whatever its size. But a death makes all of it start over.
ENGINES_PER_GROUP = 8


@dataclass(eq=False, kw_only=True)
class Group(Outlet):
    """The process group of one trainer rank and the ranks of some engines."""

    address: str
    port: int
    joined: set[Engine] = field(default_factory=set)


class Broadcast:
    """Keeps the groups. Engines that take whole updates share them, and any other has one of its own."""

    def __init__(self, pool: EnginePool, ranks: Ranks) -> None:
        assert pool.plan.trainer
        self._pool = pool
        self._ranks = ranks
        self._backend = "nccl" if pool.plan.device == "cuda" else "gloo"
        self._groups: list[Group] = []
        self._cannot_share: set[Engine] = set()

        slots = pool.plan.trainer.slots
        nodes = len({slot.bundle for slot in slots})
        # The first rank of each node, then the second of each, and so on.
        self._senders = sorted(range(len(slots)), key=lambda rank: (slots[rank].index, slots[rank].bundle))
        engines = [engine for engine in pool.engines if engine.plan.transport == "broadcast"]
        shared_groups = min(math.ceil(len(engines) / ENGINES_PER_GROUP), nodes)
        self._own_sender = {engine: self._senders[i % len(slots)] for i, engine in enumerate(engines)}
        self._shared_sender = {
            engine: self._senders[i * shared_groups // len(engines)] for i, engine in enumerate(engines)
        }

    async def update(self, recipients: Recipients, buckets: list[list[TensorInfo]]) -> None:
        """Give all buckets to each of the engines that stays alive."""
        waiting = [engine for engine in recipients.survivors() if engine in self._own_sender]
        while waiting:
            groups = await self._connect(waiting)
            senders = {group.ranks[0] for group in groups}
            portions = [Portion() if rank in senders else None for rank in range(len(self._senders))]
            await self._ranks.all(TrainerRank.choose_receivers, portions)
            await Stream(self._pool, self._ranks, groups, partial(self._receive, buckets)).run()
            await self._ranks.all(TrainerRank.unstage)

            waiting = []
            for group in groups:
                if group.closed:
                    self._note_failure(group)
                    waiting += group.members.survivors()

    async def close(self) -> None:
        """Make external engines leave their groups, since they outlive us."""
        for group in self._groups:
            for engine in group.members.survivors():
                if engine.process is None:
                    with contextlib.suppress(EngineUnavailable, EngineRefused):
                        await engine.client.leave_group(group.name)

    async def _connect(self, engines: list[Engine]) -> list[Group]:
        """Return groups that hold exactly these engines. One that is intact is used again."""
        by_sender = defaultdict(list)
        teams = []
        for engine in sorted(engines, key=self._pool.engines.index):
            if engine.client.takes_whole_updates and engine not in self._cannot_share:
                by_sender[self._shared_sender[engine]].append(engine)
            else:
                teams.append([engine])
        teams += by_sender.values()

        sharing = {engine for team in teams if len(team) > 1 for engine in team}
        for group in self._groups:
            members = group.members.engines
            # An engine is in one shared group at a time.
            is_replaced = group.is_shared and members not in teams and not sharing.isdisjoint(members)
            if not group.closed and (is_replaced or not group.is_intact):
                await group.close(self._ranks)
        self._groups = [group for group in self._groups if not group.closed]
        kept = [group.members.engines for group in self._groups]
        self._groups += await together(self._open(Recipients(team)) for team in teams if team not in kept)
        return [group for group in self._groups if group.members.engines in teams]

    async def _open(self, members: Recipients) -> Group:
        first, *others = members.engines
        sender = self._shared_sender[first] if others else self._own_sender[first]
        name = f"{SHARED_GROUP if others else 'slimerl-'}{secrets.token_hex(6)}"
        address = self._ranks.address(sender)
        receivers = sum(engine.ranks for engine in members.engines)
        port = await self._ranks.one(
            sender, TrainerRank.open_broadcast, name, address, receivers, bool(others)
        )
        return Group(name=name, ranks=[sender], members=members, address=address, port=port)

    async def _receive(self, buckets: list[list[TensorInfo]], group: Group, engine: Engine) -> None:
        client = engine.client
        if engine not in group.joined:
            sizes = [member.ranks for member in group.members.engines]
            await client.join_group(
                group.name,
                group.address,
                group.port,
                first_rank=1 + sum(sizes[: group.members.engines.index(engine)]),  # the sender is rank 0
                size=1 + sum(sizes),
                backend=self._backend,
            )
            group.joined.add(engine)
        if group.is_shared:
            await client.update_from_shared_group(group.name)
            return
        await client.begin_update()
        for tensors in buckets:
            await client.update_from_group(group.name, tensors)
        await client.end_update()

    def _note_failure(self, group: Group) -> None:
        """Part the engines of a group that failed though none of them died, since it would fail again."""
        if group.members.all_survive():
            self._cannot_share.update(group.members.engines)
            names = ", ".join(engine.name for engine in group.members.engines)
            log.warning(f"{names} get a broadcast group each, as their shared one failed: {group.failure}")
