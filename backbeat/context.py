"""Which task the calling code is part of. Each thread, greenlet and coroutine has its own answer."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backbeat.app.request import Request

current_request: "ContextVar[Request | None]" = ContextVar("backbeat.request", default=None)
