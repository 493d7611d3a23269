"""Carrying OpenTelemetry's context from a task's caller to its run. The library is never imported for nothing."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from backbeat import states

if TYPE_CHECKING:
    from backbeat.app.running import Run

#: A process that has not imported this has no context to pass on.
_CONTEXT = "opentelemetry.context"
_UNTRACED = nullcontext()


def inject(headers: dict[str, Any]) -> None:
    """Add the caller's context to a message's headers."""
    if _CONTEXT in sys.modules:
        from opentelemetry import propagate

        propagate.inject(headers)


def around(run: "Run") -> AbstractContextManager[None]:
    """Make `run` a span in its caller's trace, for the length of a `with` block."""
    if _CONTEXT in sys.modules or ("traceparent" in run.request.all_headers and _is_installed()):
        return _span(run)
    return _UNTRACED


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
