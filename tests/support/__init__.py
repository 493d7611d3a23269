"""What the tests and benchmarks share: real servers, real processes and waiting for them."""

from tests.support.waiting import wait_until

__all__ = ["wait_until"]
