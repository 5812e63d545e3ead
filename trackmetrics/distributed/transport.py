"""The ranks that a container spans, and the collectives between them.

Statistics travel over a separate Gloo group, which is created at the first collective call. So a read never pairs with
a gradient reduction, and it works the same under NCCL, since statistics are on the host by then.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from trackmetrics.distributed import reduction
from trackmetrics.distributed.channel import Channel
from trackmetrics.distributed.reduction import ReductionError, Sums

_IS_AVAILABLE = dist.is_available()
_PIPELINE_DIMENSION = "pp"


@dataclass(frozen=True)
class RankGroup:
    """The global ranks in `members`, or all ranks if it is ``None``. It can be pickled.

    `is_replica` marks a slice of a device mesh whose data another slice also has, and logs.
    """

    distributed: bool = True
    members: tuple[int, ...] | None = None
    timeout: float | None = None
    is_replica: bool = False

    @classmethod
    def create(cls, distributed: bool, group: object, timeout: float | None) -> Self:
        """Validate the ``distributed``, ``process_group`` and ``timeout`` options of a container."""
        if group is None or not distributed:
            return cls(bool(distributed), None, timeout)
        if isinstance(group, DeviceMesh) and group.get_coordinate() is not None:
            members = tuple(sorted(group.mesh.flatten().tolist()))
            is_replica = _find_logging_rank(group) not in members
        elif isinstance(group, dist.ProcessGroup):
            members, is_replica = tuple(dist.get_process_group_ranks(group)), False
            timeout = timeout or _get_group_timeout(group)
        else:
            raise ValueError(
                f"process_group must be a ProcessGroup or a DeviceMesh that contains this rank, got {group!r}"
            )
        return cls(True, None if members == tuple(range(dist.get_world_size())) else members, timeout, is_replica)

    def get_rank(self) -> int:
        """Return the index of this process among the members."""
        if not self.distributed or not _is_initialized():
            return 0
        return dist.get_rank() if self.members is None else self.members.index(dist.get_rank())

    def get_world_size(self) -> int:
        if not self.distributed or not _is_initialized():
            return 1
        return dist.get_world_size() if self.members is None else len(self.members)

    def is_writer(self) -> bool:
        """Return whether this process is the one that logs."""
        if not _is_initialized():
            return True
        return not self.is_replica and (self.get_rank() if self.distributed else dist.get_rank()) == 0

    def all_reduce[Payload](
        self, sums: Sums, payload: Payload, merge: Callable[[Payload, Payload], Payload]
    ) -> tuple[Sums, Payload]:
        """Collective: return `sums` added by key over all ranks, and their payloads merged in rank order.

        The result is bit-identical on all ranks and independent of timing. It may alias the arguments.

        Args:
            sums: Arrays for Gloo's ring all-reduce. Their keys and dtypes may differ between ranks.
            payload: Anything that `encode_message` takes. `merge` gets that of another rank with lists for tuples.
            merge: A pure, associative function of the merged payloads of lower ranks and of higher ranks.

        Raises:
            ReductionError: On every rank, if `merge` raised on any rank or the shapes of a sum differ.
            RuntimeError: If a rank does not arrive within the timeout, or the connection is lost.
        """
        world = dist.group.WORLD  # This reference keeps the channel open until the call returns.
        assert world is not None
        channel, default_timeout = _get_channel(world, self.members)
        result = channel.run(
            lambda connection: reduction.all_reduce(connection, sums, payload, merge), self.timeout or default_timeout
        )
        if isinstance(result, ReductionError):
            raise result
        return result


def _is_initialized() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()


def _get_group_timeout(group: dist.ProcessGroup) -> float:
    device_type = dist.get_backend_config(group).partition(":")[0]
    options = getattr(group.get_backend(torch.device(device_type)), "options", None)
    return (dist.default_pg_timeout if options is None else options._timeout).total_seconds()


def _find_logging_rank(mesh: DeviceMesh) -> int:
    """Return the first rank of the mesh that `mesh` is a slice of. In a pipeline, the last stage has the outputs."""
    root = mesh._get_root_mesh()
    names = root.mesh_dim_names or ("",) * root.ndim
    return int(root.mesh[tuple(-1 if name == _PIPELINE_DIMENSION else 0 for name in names)])


type _Channels = dict[tuple[int, ...] | None, tuple[Channel, float]]

_channels_by_world: weakref.WeakKeyDictionary[dist.ProcessGroup, _Channels] = weakref.WeakKeyDictionary()
_channels_lock = threading.Lock()


def _get_channel(world: dist.ProcessGroup, members: tuple[int, ...] | None) -> tuple[Channel, float]:
    """Return the channel of `members` and the default timeout. It is closed when `world` is freed."""
    with _channels_lock:
        channels = _channels_by_world.setdefault(world, {})
        if members not in channels:
            digest = hashlib.sha256(repr(members).encode()).hexdigest()[:16]
            store = dist.PrefixStore(f"trackmetrics/{digest}", world.get_group_store())
            channel = Channel(store, members or tuple(range(world.size())), world.rank())
            channels[members] = channel, _get_group_timeout(world)
            weakref.finalize(world, channel.close)
        return channels[members]
