"""Readers and writers for the pack and LMDB formats."""
