"""Redis: kombu's lists and envelopes, shared with Celery, plus leases, delays and dead letters."""
