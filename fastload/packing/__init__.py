"""Writes, verifies and unpacks packs and LMDB files."""
