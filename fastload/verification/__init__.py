"""Verifies each fast path against the library whose behavior it reproduces (contract 18).

`verifier.py` is the entry point. It uses `libraries.py` to identify the installed libraries, `journal.py` to
share results between processes and jobs, and `isolation.py` to run comparisons without side effects.
"""
