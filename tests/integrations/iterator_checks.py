"""Detects which iterator a loader uses."""

import fastload


def count_fastload_batches(loader):
    return sum(epoch["batches"] for epoch in fastload.report(loader).to_dict()["epochs"])
