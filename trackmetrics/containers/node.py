"""The tree of tasks that a container is."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trackmetrics.distributed.synchronizer import SyncMember, synchronize
from trackmetrics.distributed.transport import RankGroup
from trackmetrics.functional.diagnostics import raise_for_invalid_batches
from trackmetrics.functional.results import Aggregation, Path
from trackmetrics.reporting.cursors import LogState
from trackmetrics.state.batch_state import BatchState
from trackmetrics.state.task_state import LockSet, TaskState, drain_buffers


class Node:
    """One task with its ranks and its log state, and for a group of containers, its children.

    Attributes:
        is_bare: Whether its result is one value.
        is_optional: Whether it is a meter that another rank or a checkpoint need not have.
    """

    def __init__(
        self,
        state: TaskState[Any],
        ranks: RankGroup,
        class_names: Sequence[str] = (),
        is_bare: bool = False,
        is_optional: bool = False,
        aggregation: Aggregation | None = None,
    ) -> None:
        self.state, self.plan, self.ranks, self.class_names = state, state.plan, ranks, class_names
        self.is_bare, self.is_optional, self.aggregation = is_bare, is_optional, aggregation
        self.log_state = LogState()
        self.children: dict[str, Node] = {}

    def walk(self) -> dict[Path, Node]:
        """Return this node, then all below it, by path."""
        nodes: dict[Path, Node] = {(): self}
        for name, child in list(self.children.items()):
            nodes.update({(name, *path): node for path, node in child.walk().items()})
        return nodes

    def lock(self) -> LockSet:
        return LockSet([node.state for node in self.walk().values()] if self.children else [self.state])

    def create_child(self, name: str) -> Node:
        """Return a new meter of this group, which is not yet part of it."""
        raise KeyError(name)

    def add_child(self, name: str, child: Node) -> None:
        """Add a child. A new one starts in this group's epoch."""
        group_state = self.state.accumulator.state
        for node in child.walk().values():
            accumulator = node.state.accumulator
            state = accumulator.state
            if not (state.reset_index or state.update_count or state.local_update_count):
                closed_epoch = group_state.closed_epoch
                accumulator.commit(
                    state._replace(
                        reset_index=group_state.reset_index, epoch=group_state.epoch, closed_epoch=closed_epoch
                    )
                )
        self.children[name] = child

    def find_parent(self, path: Path) -> Node:
        return self.children[path[0]].find_parent(path[1:]) if len(path) > 1 else self

    def adopt(self, path: Path) -> Node:
        """Return the meter that another rank, container or checkpoint has at `path`, which is added if need be."""
        parent = self.find_parent(path)
        if path[-1] not in parent.children:
            parent.add_child(path[-1], parent.create_child(path[-1]))
        return parent.children[path[-1]]

    def set_ranks(self, ranks: RankGroup) -> None:
        self.ranks = ranks

    def set_log_state(self, log_state: LogState) -> None:
        self.log_state = log_state

    def drain(self, includes_last_batch: bool) -> dict[Path, Node]:
        """Move all updates to the accumulators, and in a single process count them as synced. Return the nodes."""
        nodes = self.walk()
        drain_buffers([node.state for node in nodes.values()], includes_last_batch)
        for node in nodes.values():
            if node.ranks.get_world_size() == 1:
                node.state.accumulator.apply_local_sync(node.state.row_count, includes_last_batch)
        return nodes

    def synchronize(self, members: Mapping[Path, SyncMember], call: str, includes_last_batch: bool) -> None:
        """Collective: sync drained `members`. `call` must be the same on all ranks."""
        synchronize(
            members,
            call,
            includes_last_batch,
            lambda path: self.adopt(path).state.accumulator,
            lambda path: self.find_parent(path).create_child(path[-1]).plan.schema,
        )

    def drain_and_synchronize(self, call: str, includes_last_batch: bool) -> dict[Path, Node]:
        """Collective: give every rank the data of all. Return the nodes, with those that only other ranks had."""
        nodes = self.walk()
        drain_buffers([node.state for node in nodes.values()], includes_last_batch)
        self.synchronize(describe_members(nodes), call, includes_last_batch)
        return self.walk() if self.children else nodes


def describe_members(nodes: Mapping[Path, Node]) -> dict[Path, SyncMember]:
    return {
        path: SyncMember(
            node.state.accumulator,
            node.ranks,
            node.state.row_count,
            node.is_optional,
            node.state.max_stored_bytes if isinstance(node.state, BatchState) else math.inf,
        )
        for path, node in nodes.items()
    }


def get_configuration(nodes: Mapping[Path, Node]) -> dict[str, Any]:
    """Return what has to match between containers whose data is joined."""
    return {"/".join(path): node.plan.spec for path, node in nodes.items() if not node.is_optional}


def report_invalid_batches(nodes: Mapping[Path, Node]) -> None:
    """Raise, once, for the batches that an accelerator voided."""
    raise_for_invalid_batches(sum([node.state.accumulator.take_invalid_batch_count() for node in nodes.values()]))
