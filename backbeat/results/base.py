"""What all backends share: the shape of a stored result, and waiting for one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from kombu.serialization import registry

from backbeat import states, urls
from backbeat.conf import Settings
from backbeat.exceptions import ImproperlyConfigured, TimeoutError
from backbeat.protocol import bodies, failures

if TYPE_CHECKING:
    from backbeat.app.request import Request

#: A stored result: status, result, traceback, children, date_done, task_id.
Meta = dict[str, Any]

KEY_PREFIX = "celery-task-meta-"
_FIRST_POLL, _SLOWEST_POLL = 0.0005, 0.05


class Backend(ABC):
    """A subclass keeps bytes under keys, and raises StorageError while it cannot."""

    enabled = True
    #: Whether old results go by themselves, without beat's daily call of `cleanup`.
    supports_autoexpire = False

    def __init__(self, url: str, conf: Settings) -> None:
        self.url = url
        self.conf = conf
        self.expires = conf.result_expires or None
        self._accepted = bodies.content_types(conf.result_accept_content or conf.accept_content)
        self._content_type, self._encoding, _ = bodies.encode({}, conf.result_serializer)
        if conf.result_serializer != "json" and registry.name_to_type[conf.result_serializer] not in self._accepted:
            raise ImproperlyConfigured(
                f"result_serializer is {conf.result_serializer!r}: add that to result_accept_content, "
                "or no result could be read."
            )
        self._accepted |= {self._content_type}

    @abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abstractmethod
    def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def cleanup(self) -> None:  # noqa: B027
        """Delete the results that have expired."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections. Later use opens new ones."""

    def watch(self, key: str, deadline: float) -> Generator[bytes | None, None, None]:
        """Yield the value now, and then whenever it may have changed, until the monotonic `deadline`."""
        pause = _FIRST_POLL
        while True:
            yield self.get_many([key])[0]
            if (left := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(pause, left))
            pause = min(pause * 1.3, _SLOWEST_POLL)

    def as_uri(self) -> str:
        return urls.mask(self.url)

    def store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, request: "Request | None" = None
    ) -> None:
        """Raises EncodeError if `result` cannot be serialised."""
        meta = {
            "status": state,
            "result": failures.to_data(result) if isinstance(result, BaseException) else result,
            "traceback": traceback,
            "children": [child.as_tuple() for child in request.children] if request else [],
            "date_done": datetime.now(UTC).isoformat() if state in states.READY_STATES else None,
            "task_id": task_id,
        }
        if request:
            meta |= self._facts_of(request)
        self.put(KEY_PREFIX + task_id, self.encode(meta))

    def _facts_of(self, request: "Request") -> Meta:
        facts: Meta = {}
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

    def wait_for(self, task_id: str, timeout: float | None, on_message: Callable[[Meta], object] | None = None) -> Meta:
        """The task's final state. `on_message` is given each state that is seen on the way."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        meta, seen = self._to_meta(task_id, None), None
        with closing(self.watch(KEY_PREFIX + task_id, deadline)) as values:
            for value in values:
                if value is not None and value != seen:
                    meta, seen = self._to_meta(task_id, value), value
                    if on_message:
                        on_message(meta)
                    if meta["status"] in states.READY_STATES:
                        return meta
        raise not_ready(task_id, meta["status"], timeout)

    def forget(self, task_id: str) -> None:
        self.delete(KEY_PREFIX + task_id)

    def encode(self, value: Any) -> bytes:
        return bodies.encode(value, self.conf.result_serializer)[2]

    def decode(self, value: bytes) -> Any:
        return bodies.decode(value, self._content_type, self._encoding, self._accepted)

    def _to_meta(self, task_id: str, value: bytes | None) -> Meta:
        if value is None:
            return {"status": states.PENDING, "result": None, "traceback": None, "task_id": task_id}
        meta: Meta = self.decode(value)
        if meta["status"] in states.EXCEPTION_STATES:
            meta["result"] = failures.from_data(meta["result"])
        return meta


def not_ready(task_id: str, state: str, timeout: float | None) -> TimeoutError:
    hint = " Is a worker running on its queue?" if state == states.PENDING else ""
    return TimeoutError(f"Task {task_id} is still {state} after {timeout:g}s.{hint}")


class NoBackend(Backend):
    """Stores nothing, and tells whoever asks for a result what to set."""

    enabled = False
    supports_autoexpire = True

    def put(self, key: str, value: bytes) -> None:
        pass

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        raise ImproperlyConfigured(
            "No result backend is set, so there is no result to read. "
            'Set result_backend, as in App(..., backend="redis://localhost/1").'
        )

    def delete(self, key: str) -> None:
        pass
