"""What a worker's loop and the code that runs a task say to each other, maybe across a pipe.

Both are plain tuples, because one of each is copied for every task.
"""

from typing import Any

#: The fields of a Message; its queue; earlier deaths; the hard and soft limits; and whether events want a repr.
Order = tuple[tuple[Any, ...], str, int, float | None, float | None, bool]

#: A verdict; the seconds that the run took; the value's or error's repr, or a reason; and a traceback.
Report = tuple[str, float, str, str]

# A verdict is the state that the task ended in (SUCCESS, FAILURE, RETRY, IGNORED, REVOKED), or one of these.
REQUEUE = "requeue"  # The task asked to go back to its queue.
LATER = "later"  # Another worker is running the same slot.
PARK = "park"
# Only a pool says these, of a run that could record nothing.
DIED = "died"
TIMED_OUT = "timed out"
TERMINATED = "terminated"


class Abort(BaseException):
    """Thrown into a task to end it, past any `except Exception`. Its argument is the error to record."""


class Abandon(BaseException):
    """Thrown into a task to end it with nothing recorded, because its message is going back to the broker."""
