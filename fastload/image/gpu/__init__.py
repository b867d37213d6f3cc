"""Runs image plans on a GPU: a worker encodes a `GpuProgram`, and the kernels in csrc/ interpret it."""
