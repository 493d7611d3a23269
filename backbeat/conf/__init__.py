"""Settings: each declared once, with its type, default and description."""

from backbeat.conf.settings import Settings

__all__ = ["Settings"]
