"""Samplers and index orders: block shuffle, lookahead and replay. This package reads no sample data."""
