"""Readers for the source types that `pack` accepts."""
