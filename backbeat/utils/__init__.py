"""Import paths that Celery projects use."""
