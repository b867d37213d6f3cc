"""Runs one epoch: sampling, read-ahead, fetching and the transfer to the device."""
