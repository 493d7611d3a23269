"""The states of a task, as a result backend records them."""

# On its way. A task that no backend has heard of is PENDING too.
PENDING, RECEIVED, STARTED, RETRY, REJECTED = "PENDING", "RECEIVED", "STARTED", "RETRY", "REJECTED"
UNREADY_STATES = frozenset({PENDING, RECEIVED, STARTED, RETRY, REJECTED})

# Over. For the last two, `get` raises.
SUCCESS, FAILURE, REVOKED = "SUCCESS", "FAILURE", "REVOKED"
PROPAGATE_STATES = frozenset({FAILURE, REVOKED})
READY_STATES = PROPAGATE_STATES | {SUCCESS}

#: A run that raised `Ignore`. It is never stored.
IGNORED = "IGNORED"

#: Those whose stored result is an exception.
EXCEPTION_STATES = PROPAGATE_STATES | {RETRY}
ALL_STATES = (UNREADY_STATES | READY_STATES) - {REJECTED}
