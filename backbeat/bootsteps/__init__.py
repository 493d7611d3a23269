"""Steps that depend on each other, and the Blueprint that starts and stops them in order.

Nothing here knows about workers: the parent that steps are given may be any object.
"""

from backbeat.bootsteps.blueprint import CLOSE, RUN, TERMINATE, Blueprint
from backbeat.bootsteps.steps import ConsumerStep, Health, StartStopStep, Step

__all__ = ["CLOSE", "RUN", "TERMINATE", "Blueprint", "ConsumerStep", "Health", "StartStopStep", "Step"]
