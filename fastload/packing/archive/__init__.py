"""Readers for zip and tar archives."""
