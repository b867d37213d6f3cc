"""Patches the third-party decoders listed in `registry.py`, without importing their libraries."""
