"""Health from progress: a part that has been silent for too long is stuck."""

from backbeat.bootsteps.steps import Health

#: A part that waits on a frozen server is silent for a few time-outs, and is not stuck.
_STUCK_AFTER_TIMEOUTS = 6


def health_of(part: str, silent_for: float, timeout: float) -> Health:
    """`timeout` is the longest that one call to a server may take."""
    if silent_for > _STUCK_AFTER_TIMEOUTS * timeout:
        return Health(False, f"{part} has made no progress for {silent_for:.0f}s", live=False)
    return Health(True)
