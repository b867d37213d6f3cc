"""Converts a dataset's `__getitem__`, or an Arrow table, into code that fetches a whole batch at once."""
