"""Represents an image's transforms as an `ImagePlan` of operations, and runs it on the CPU or a GPU."""
