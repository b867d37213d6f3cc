"""Builds the report from a loader's metrics: bottleneck analysis, line profile and recommendations."""
