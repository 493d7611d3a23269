"""Celery's message protocol 2, as plain data and pure functions. Nothing here does I/O."""
