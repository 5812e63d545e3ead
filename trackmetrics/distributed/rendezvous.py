"""What ranks agree on through the job's key-value store: who has arrived, and whether a connection has failed.

Keys are prefixed by a session and a generation. A session is a random token of the first rank, because a store can
outlive the processes or the process group, and old keys must not be read. A generation is one connection attempt.
"""

import json
import uuid
from typing import NamedTuple, Self

import torch.distributed as dist

CONNECT_SEQUENCE = 0
"""The sequence number of connecting. Exchanges on a connection count from 1."""

_CONNECTED = b"connected"


class Failure(NamedTuple):
    """Why a generation ended, as recorded by the first rank that noticed. Ranks are indices within the group."""

    sequence: int
    is_timeout: bool
    missing_ranks: list[int]
    peer: int | None = None

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, record: bytes) -> Self:
        return cls(*json.loads(record))


class Rendezvous:
    """Every method that reads or writes the store blocks for as long as the store's host is unreachable."""

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._token = uuid.uuid4().hex
        self._session = self._token if rank == 0 else None
        self._answered_tokens: set[str] = set()
        self._has_requested = self._has_arrived = False
        self._generation = 0

    def get_generation_store(self) -> dist.Store:
        return dist.PrefixStore(f"{self._session}/{self._generation}", self._store)

    def start_next_generation(self) -> None:
        if self._has_arrived:
            self._generation, self._has_arrived = self._generation + 1, False

    def poll_connect(self) -> bool | Failure:
        """Announce this rank, and return whether all have arrived, or the failure if one of them timed out first."""
        if not self._join_session():
            return False
        store = self.get_generation_store()
        if not self._has_arrived:
            self._has_arrived = True
            self.mark_waiting(CONNECT_SEQUENCE)
            if store.add("arrival_count", 1) == self._world_size:
                store.compare_set("outcome", "", _CONNECTED.decode())
        return store.check(["outcome"]) and _decode_outcome(store.get("outcome"))

    def cancel_connect(self) -> bool | Failure:
        """Record a timeout, unless the last rank has just arrived. Return the outcome that all ranks will see."""
        failure = Failure(CONNECT_SEQUENCE, True, self.find_missing_ranks(CONNECT_SEQUENCE))
        if self._session is None:
            return failure
        return _decode_outcome(self.get_generation_store().compare_set("outcome", "", failure.encode()))

    def mark_waiting(self, sequence: int) -> None:
        _append_to_list(self.get_generation_store(), f"waiting/{sequence}", str(self._rank))

    def find_missing_ranks(self, sequence: int) -> list[int]:
        if self._session is None:
            present_ranks = {int(request.partition(":")[0]) for request in _read_list(self._store, "requests")}
        else:
            present_ranks = set(map(int, _read_list(self.get_generation_store(), f"waiting/{sequence}")))
        return sorted(set(range(self._world_size)) - present_ranks - {self._rank})

    def get_failure(self) -> Failure | None:
        store = self.get_generation_store()
        return Failure.decode(store.get("failure")) if store.check(["failure"]) else None

    def record_failure(self, failure: Failure) -> Failure:
        """Record `failure` unless another rank was first, and return the record."""
        return Failure.decode(self.get_generation_store().compare_set("failure", "", failure.encode()))

    def _join_session(self) -> bool:
        """The first rank answers each rank's token with the session, which proves that the answer is current."""
        if self._rank == 0:
            for token in set(_read_list(self._store, "requests")) - self._answered_tokens:
                self._store.set(f"session/{token}", self._token)
                self._answered_tokens.add(token)
        elif self._session is None:
            token = f"{self._rank}:{self._token}"
            if not self._has_requested:
                self._has_requested = True
                _append_to_list(self._store, "requests", token)
            if self._store.check([f"session/{token}"]):
                self._session = self._store.get(f"session/{token}").decode()
        return self._session is not None


def _append_to_list(store: dist.Store, key: str, item: str) -> None:
    store.append(key, f"{item} ")  # type: ignore[attr-defined]


def _read_list(store: dist.Store, key: str) -> list[str]:
    return store.get(key).decode().split() if store.check([key]) else []


def _decode_outcome(record: bytes) -> bool | Failure:
    return record == _CONNECTED or Failure.decode(record)
