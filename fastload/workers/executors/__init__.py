"""Executors, which run fetch tasks in the main process or in workers behind one interface."""
