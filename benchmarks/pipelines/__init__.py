"""Data pipelines modeled on public training code, and their benchmark."""
