"""Locates each sample's bytes and reads them early: far ahead into a cache, or one batch at a time."""
