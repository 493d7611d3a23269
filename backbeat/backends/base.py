"""What all backends share: the shape of a stored result, and waiting for one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from kombu.serialization import registry

from backbeat import states, urls
from backbeat.backends.chords import SHORTEST_LIFE, Count
from backbeat.conf import Settings
from backbeat.exceptions import ImproperlyConfigured, TaskRevokedError, TimeoutError
from backbeat.protocol import bodies, failures

if TYPE_CHECKING:
    from backbeat.app.request import Request

#: A stored result: status, result, traceback, children, date_done, task_id.
Meta = dict[str, Any]

KEY_PREFIX = "celery-task-meta-"
GROUP_PREFIX = "celery-taskset-meta-"
_FIRST_POLL, _SLOWEST_POLL = 0.0005, 0.05


class Backend(ABC):
    """A subclass keeps bytes under keys, and raises StorageError while it cannot."""

    enabled = True
    #: Whether old results go by themselves, without beat's daily call of `cleanup`.
    supports_autoexpire = False
    #: Whether every process reads the same results.
    is_shared = True
    counts_chords = False

    def __init__(self, url: str, conf: Settings) -> None:
        self.url = url
        self.conf = conf
        self.expires = conf.result_expires or None
        self.chord_life = self.expires and max(self.expires, SHORTEST_LIFE)
        self._accepted = bodies.content_types(conf.result_accept_content or conf.accept_content)
        self._content_type, self._encoding, _ = bodies.encode({}, conf.result_serializer)
        if conf.result_serializer != "json" and registry.name_to_type[conf.result_serializer] not in self._accepted:
            raise ImproperlyConfigured(
                f"result_serializer is {conf.result_serializer!r}: add that to result_accept_content, "
                "or no result could be read."
            )
        self._accepted |= {self._content_type}

    @abstractmethod
    def put(self, key: str, value: bytes, only_if_new: bool = False) -> None: ...

    @abstractmethod
    def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def cleanup(self) -> None:  # noqa: B027
        """Delete the results that have expired."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections. Later use opens new ones."""

    def watch(self, keys: set[str], deadline: float) -> Generator[tuple[str, bytes], None, None]:
        """Yield the keys with their values now, and then whenever they may have changed.

        Ends at the monotonic `deadline`. The caller takes keys out of the set as it loses interest.
        """
        pause = _FIRST_POLL
        while True:
            began = time.monotonic()
            yield from self.found(keys)
            if (left := deadline - (now := time.monotonic())) <= 0:
                return
            time.sleep(min(max(pause, now - began), left))  # Reading many keys must leave the writers time too.
            pause = min(pause * 1.3, _SLOWEST_POLL)

    def found(self, keys: Iterable[str]) -> list[tuple[str, bytes]]:
        listed = list(keys)
        return [(key, value) for key, value in zip(listed, self.get_many(listed), strict=True) if value is not None]

    def as_uri(self) -> str:
        return urls.mask(self.url)

    def store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, request: "Request | None" = None
    ) -> None:
        """Raises EncodeError if `result` cannot be serialised."""
        meta = _new_meta(task_id, result, state, traceback)
        if request:
            meta |= self._facts_of(request)
        self.store_meta(meta, request)

    def store_meta(self, meta: Meta, request: "Request | None") -> None:
        self.put(KEY_PREFIX + meta["task_id"], self.encode(meta))

    def mark_as_done(self, task_id: str, result: Any, request: "Request | None" = None) -> None:
        self.store_result(task_id, result, states.SUCCESS, None, request)

    def mark_as_failure(
        self, task_id: str, exc: BaseException, traceback: str | None = None, request: "Request | None" = None
    ) -> None:
        self.store_result(task_id, exc, states.FAILURE, traceback, request)

    def mark_as_revoked(self, task_ids: Sequence[str]) -> None:
        """Tell callers now about tasks that may wait in the broker for long. One that has begun keeps its state."""
        task_ids = [task_ids] if isinstance(task_ids, str) else task_ids
        for known in self.get_task_metas(task_ids) if self.is_shared else ():
            if known["status"] in (states.PENDING, states.RETRY):
                meta = _new_meta(known["task_id"], TaskRevokedError("revoked"), states.REVOKED, None)
                self.put(KEY_PREFIX + meta["task_id"], self.encode(meta), known["status"] == states.PENDING)

    def _facts_of(self, request: "Request") -> Meta:
        facts: Meta = {"children": [child.as_tuple() for child in request.children]}
        if request.group:
            facts["group_id"] = request.group
        if request.parent_id:
            facts["parent_id"] = request.parent_id
        if self.conf.result_extended:
            facts |= {"name": request.task, "args": request.args, "kwargs": request.kwargs}
            facts |= {"worker": request.hostname, "retries": request.retries, "queue": request.queue}
        return facts

    def get_task_meta(self, task_id: str) -> Meta:
        return self.get_task_metas([task_id])[0]

    def get_task_metas(self, task_ids: Sequence[str]) -> list[Meta]:
        values = self.get_many([KEY_PREFIX + task_id for task_id in task_ids])
        return [self._to_meta(task_id, value) for task_id, value in zip(task_ids, values, strict=True)]

    def follow(self, task_ids: Iterable[str], timeout: float | None) -> Generator[Meta, None, None]:
        """Yield each state that is seen, until every task is over or the time is up."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        keys = {KEY_PREFIX + task_id for task_id in task_ids}
        seen: dict[str, bytes] = {}
        with closing(self.watch(keys, deadline)) as values:
            for key, value in values:
                if key in keys and seen.get(key) != value:
                    meta = self._to_meta(key.removeprefix(KEY_PREFIX), value)
                    if meta["status"] in states.READY_STATES:
                        keys.remove(key)
                    else:
                        seen[key] = value
                    yield meta
                    if not keys:
                        return

    def forget(self, task_id: str) -> None:
        self.delete(KEY_PREFIX + task_id)

    def save_group(self, group_id: str, as_tuple: Any) -> None:
        self.put(GROUP_PREFIX + group_id, self.encode({"result": as_tuple}))

    def restore_group(self, group_id: str) -> Any:
        value = self.get_many([GROUP_PREFIX + group_id])[0]
        return value and self.decode(value)["result"]

    def delete_group(self, group_id: str) -> None:
        self.delete(GROUP_PREFIX + group_id)

    def require_chords(self) -> None:
        if not self.counts_chords:
            raise ImproperlyConfigured(
                "A chord, or a group that something follows, is counted in the result backend. "
                f"Set result_backend to Redis, PostgreSQL or SQLite: {self.as_uri()} stores nothing."
            )

    def open_chord(self, group_id: str, size: int, afresh: bool) -> None:
        """Before any member is sent. Only `afresh` lets a chord that has finished run again."""
        self.require_chords()

    def count_member(self, group_id: str, task_id: str, index: int | None, entry: bytes) -> Count | list[bytes]:
        """Count a member once, however often it comes. Whoever is given all the entries must send the body."""
        self.require_chords()
        return Count.NOTHING_TO_DO

    def close_chord(self, group_id: str) -> None:
        """The body has been sent."""
        self.require_chords()

    def chord_entry(self, task_id: str, state: str, result: Any) -> bytes:
        return self.encode([1, task_id, state, _as_data(result)])

    def read_chord_entry(self, entry: bytes) -> tuple[str, str, Any]:
        _, task_id, state, result = self.decode(entry)
        return task_id, state, failures.from_data(result) if state in states.EXCEPTION_STATES else result

    def encode(self, value: Any) -> bytes:
        return bodies.encode(value, self.conf.result_serializer)[2]

    def decode(self, value: bytes) -> Any:
        return bodies.decode(value, self._content_type, self._encoding, self._accepted)

    def _to_meta(self, task_id: str, value: bytes | None) -> Meta:
        if value is None:
            return {"status": states.PENDING, "result": None, "traceback": None, "task_id": task_id}
        meta: Meta = self.decode(value) | {"task_id": task_id}
        if meta["status"] in states.EXCEPTION_STATES:
            meta["result"] = failures.from_data(meta["result"])
        return meta


def _new_meta(task_id: str, result: Any, state: str, traceback: str | None) -> Meta:
    return {
        "status": state,
        "result": _as_data(result),
        "traceback": traceback,
        "children": [],
        "date_done": datetime.now(UTC).isoformat() if state in states.READY_STATES else None,
        "task_id": task_id,
    }


def _as_data(result: Any) -> Any:
    return failures.to_data(result) if isinstance(result, BaseException) else result


def not_ready(task_id: str, state: str, timeout: float | None) -> TimeoutError:
    hint = " Is a worker running on its queue?" if state == states.PENDING else ""
    return TimeoutError(f"Task {task_id} is still {state} after {timeout:g}s.{hint}")


class NoBackend(Backend):
    """Stores nothing, and tells whoever asks for a result what to set."""

    enabled = is_shared = False
    supports_autoexpire = True

    def put(self, key: str, value: bytes, only_if_new: bool = False) -> None:
        pass

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        raise ImproperlyConfigured(
            "No result backend is set, so there is no result to read. "
            'Set result_backend, as in App(..., backend="redis://localhost/1").'
        )

    def delete(self, key: str) -> None:
        pass
