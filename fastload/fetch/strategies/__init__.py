"""Strategies for fetching a batch's samples from a dataset. A BatchFetcher selects one when created."""
