"""Counters, timings and stack samples that the data path records for the profiler."""
