"""Isolates all uses of other libraries' private APIs, so that a new release affects only one module."""
