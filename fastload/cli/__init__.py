"""The `fastload` command."""
