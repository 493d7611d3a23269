"""Watching and steering workers from any process: commands, events, and the record of revoked tasks."""
