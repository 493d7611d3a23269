"""Import paths that Celery projects use."""

from backbeat.protocol.messages import new_id as uuid

__all__ = ["uuid"]
