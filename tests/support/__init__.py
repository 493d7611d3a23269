"""What the tests and benchmarks share: real servers, real processes and waiting for them."""

from tests.support.launching import ROOT, free_port
from tests.support.waiting import wait_until

__all__ = ["ROOT", "free_port", "wait_until"]
