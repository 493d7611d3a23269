"""What counting a chord's member can come to, on any backend."""

from enum import Enum

#: How long one process has the sole right to send a chord's body.
CLAIM_SECONDS = 6
#: A chord's count is kept at least this long after its latest member, however soon results expire.
SHORTEST_LIFE = 86400


class Count(Enum):
    NOTHING_TO_DO = 0  # Members are missing, or the body has been sent.
    CLAIMED = 1  # Another process is sending the body. It may yet die, so ask again.
