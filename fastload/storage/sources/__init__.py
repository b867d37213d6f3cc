"""Byte sources: local files, remote object stores, and the disk cache in front of them."""
