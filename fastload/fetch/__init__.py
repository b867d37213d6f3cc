"""Fetches the samples for a list of indices and collates them into a batch."""
