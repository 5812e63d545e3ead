"""Messages and sums over one Gloo process group."""

from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trackmetrics.distributed.serialization import decode_message, encode_message, get_message_length

_MIN_FRAME_BYTES, _MAX_FRAME_BYTES = 1 << 10, 1 << 18
_FRAME_TAG, _OVERFLOW_TAG = 0, 1


class PeerError(Exception):
    """Gloo timed out or lost its connection to `peer`, which is ``None`` in an operation of all ranks."""

    def __init__(self, peer: int | None) -> None:
        super().__init__(peer)
        self.peer = peer


class Connection:
    """A Gloo group that ``torch.distributed`` does not register, so it never affects the job's own collectives.

    Gloo needs a message's length before it receives. Each direction between two ranks therefore has a frame size that
    both derive from the earlier messages. A message that exceeds its frame takes a second transfer.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size, self._timeout = rank, world_size, timedelta(seconds=timeout)
        self._send_frame_bytes: dict[int, int] = defaultdict(lambda: _MIN_FRAME_BYTES)
        self._receive_frame_bytes: dict[int, int] = defaultdict(lambda: _MIN_FRAME_BYTES)
        self._posted_receives: dict[int, tuple[bytearray, dist.Work]] = {}
        with _ErrorTranslator(None):
            self._group: Any = dist.ProcessGroupGloo(store, rank, world_size, self._timeout)

    def set_timeout(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)

    def close(self) -> None:
        """Close the sockets, which fails the pending operations of all peers."""
        self._group, self._posted_receives = None, {}

    def send(self, peer: int, value: object) -> None:
        with _ErrorTranslator(peer):
            for work in self._start_send(peer, value):
                work.wait(self._timeout)

    def receive(self, peer: int) -> Any:
        with _ErrorTranslator(peer):
            return self._finish_receive(peer, *self._start_receive(peer))

    def exchange(self, peer: int, value: object) -> Any:
        """Send `value` to `peer` while receiving its value.

        Gloo transmits only once the receiver has announced a buffer. The receive of the next exchange is therefore
        posted now, which saves that exchange a round trip: the later of the two ranks finds the message waiting.
        """
        with _ErrorTranslator(peer):
            posted = self._posted_receives.pop(peer, None)
            frame, receive_work = posted or self._start_receive(peer)
            send_works = self._start_send(peer, value)
            received = self._finish_receive(peer, frame, receive_work)
            for work in send_works:
                work.wait(self._timeout)
        with suppress(RuntimeError):  # `peer` may exit after its last exchange.
            self._posted_receives[peer] = self._start_receive(peer)
        return received

    def all_reduce(self, array: np.ndarray) -> None:
        """Sum `array` over all ranks in place. Its shape and dtype must be the same on all of them."""
        options = dist.AllreduceOptions()
        options.timeout = self._timeout
        with _ErrorTranslator(None):
            self._group.allreduce([torch.from_numpy(array)], options).wait()

    def _start_send(self, peer: int, value: object) -> list[dist.Work]:
        message, frame_bytes = encode_message(value), self._send_frame_bytes[peer]
        self._send_frame_bytes[peer] = _get_next_frame_bytes(frame_bytes, len(message))
        message += bytes(max(0, frame_bytes - len(message)))
        works = [self._group.send([torch.frombuffer(message, dtype=torch.uint8, count=frame_bytes)], peer, _FRAME_TAG)]
        if len(message) > frame_bytes:
            overflow = torch.frombuffer(message, dtype=torch.uint8, offset=frame_bytes)
            works.append(self._group.send([overflow], peer, _OVERFLOW_TAG))
        return works

    def _start_receive(self, peer: int) -> tuple[bytearray, dist.Work]:
        frame = bytearray(self._receive_frame_bytes[peer])
        return frame, self._group.recv([torch.frombuffer(frame, dtype=torch.uint8)], peer, _FRAME_TAG)

    def _finish_receive(self, peer: int, frame: bytearray, work: dist.Work) -> Any:
        work.wait(self._timeout)
        length = get_message_length(frame)
        self._receive_frame_bytes[peer] = _get_next_frame_bytes(len(frame), length)
        if length <= len(frame):
            return decode_message(frame)
        message = bytearray(length)
        message[: len(frame)] = frame
        overflow = torch.frombuffer(message, dtype=torch.uint8, offset=len(frame))
        self._group.recv([overflow], peer, _OVERFLOW_TAG).wait(self._timeout)
        return decode_message(message)


def _get_next_frame_bytes(frame_bytes: int, message_bytes: int) -> int:
    """Leave 12.5% headroom, and shrink gradually, since containers of different sizes often alternate."""
    required_bytes = message_bytes + message_bytes // 8 if message_bytes < _MAX_FRAME_BYTES else 0
    return max(_MIN_FRAME_BYTES, required_bytes, frame_bytes - frame_bytes // 16)


class _ErrorTranslator:
    """Raises Gloo's errors as a `PeerError`."""

    def __init__(self, peer: int | None) -> None:
        self._peer = peer

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError):
            raise PeerError(self._peer) from error
