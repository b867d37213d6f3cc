"""Caches decoded values, so that later epochs of a job do not decode the same files again."""
