"""Carrying OpenTelemetry's context from a task's caller to its run. It costs next to nothing where unused."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from backbeat import states

if TYPE_CHECKING:
    from backbeat.app.run import Run

# A process that has not imported these does not trace. One that has may not either: redis-py imports them.
_CONTEXT, _TRACE = "opentelemetry.context", "opentelemetry.trace"
_UNTRACED = nullcontext()
_FLUSH_MILLISECONDS = 3000


def inject(headers: dict[str, Any]) -> None:
    """Add the caller's context to a message's headers."""
    # Another thread may be halfway through importing it.
    if (get_current := getattr(sys.modules.get(_CONTEXT), "get_current", None)) and get_current():
        from opentelemetry import propagate

        propagate.inject(headers)


def around(run: "Run") -> AbstractContextManager[None]:
    """Make `run` a span in its caller's trace, for the length of a `with` block."""
    headers = run.request.all_headers
    if _has_provider() or (("traceparent" in headers or "baggage" in headers) and _is_installed()):
        return _span(run)
    return _UNTRACED


def flush() -> None:
    """Export the spans that wait. A pool's child ends without running the exit handler that would."""
    if _has_provider() and (force_flush := getattr(sys.modules[_TRACE].get_tracer_provider(), "force_flush", None)):
        force_flush(_FLUSH_MILLISECONDS)


def _has_provider() -> bool:
    get_provider = getattr(sys.modules.get(_TRACE), "get_tracer_provider", None)
    return get_provider is not None and type(get_provider()).__name__ != "ProxyTracerProvider"


@cache
def _is_installed() -> bool:
    try:
        import_module(_CONTEXT)
    except ImportError:
        return False
    return True


@contextmanager
def _span(run: "Run") -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    request = run.request
    texts = {name: value for name, value in request.all_headers.items() if isinstance(value, str)}
    facts = {
        "messaging.system": "backbeat",
        "messaging.operation.type": "process",
        "messaging.message.id": request.id,
        "messaging.destination.name": request.queue or "",
    }
    token = context.attach(propagate.extract(texts, context.Context()))
    try:
        tracer = trace.get_tracer("backbeat")
        with tracer.start_as_current_span(run.task.name, kind=trace.SpanKind.CONSUMER, attributes=facts) as span:
            yield
            span.set_attribute("backbeat.state", run.state)
            if run.state == states.FAILURE:
                span.record_exception(run.value)
                span.set_status(trace.StatusCode.ERROR, type(run.value).__name__)
    finally:
        context.detach(token)
