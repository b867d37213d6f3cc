"""Restores the position of an arbitrary sampler or iterable dataset from snapshots and by replay."""
