"""Inspects user objects without running their code, to find wrappers, open files, patches and changes."""
