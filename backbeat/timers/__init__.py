"""Timers with one contract, fired in three ways: by a loop, by a thread, or by a green hub."""
