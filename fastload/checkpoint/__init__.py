"""ResumableDataLoader and its checkpointers, which restore a position by batch count or by replay."""

from fastload.checkpoint.loader import ResumableDataLoader

__all__ = ["ResumableDataLoader"]
