"""Benchmarks against torch's DataLoader. Run each as `python -m benchmarks.NAME --help`."""
