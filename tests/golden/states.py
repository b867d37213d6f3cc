"""The loaders behind states.json, which holds states of version 1 and the batches that followed them.

Commit b18fac4 wrote that file by running this one. It must never be written again.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils import data

import fastload

COUNT = 150


class Files(data.Dataset):
    """Their sizes decide the blocks under a budget."""

    def __init__(self, root):
        self.paths = [str(Path(root, f"{number}.bin")) for number in range(COUNT)]
        for number, path in enumerate(self.paths):
            Path(path).write_bytes(bytes(5000 + 20 * number))

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return index, random.randrange(1000), int(torch.randint(1000, ()))


def ranked(dataset, rank, ranks, **options):
    return {"sampler": data.DistributedSampler(dataset, ranks, rank, seed=7), **options}


ORDERS = {
    "sequential": lambda *_: {},
    "shuffle": lambda *_: {"shuffle": True},
    "blocks": lambda *_: {"shuffle": True, "block_shuffle": True},
    "blocks under a budget": lambda *_: {"shuffle": True, "block_shuffle": True, "readahead_bytes": 700_000},
    "weighted": lambda *_: {"sampler": data.WeightedRandomSampler(range(COUNT), 60)},
    "ranks": ranked,
    "ranks by blocks": lambda *given: ranked(*given, block_shuffle=True),
    "ranks under a budget": lambda *given: ranked(*given, block_shuffle=True, readahead_bytes=400_000),
    "block sampler": lambda dataset, rank, ranks: {
        "sampler": fastload.BlockShuffleSampler(
            dataset, block_size=4, window=32, num_replicas=ranks, rank=rank
        )
    },
}


def build(name, dataset, rank=1, ranks=2, batch_size=5):
    return fastload.ResumableDataLoader(dataset, batch_size, **ORDERS[name](dataset, rank, ranks))


def listed(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def record(name, dataset):
    """Stops in the second epoch. Keeps what came before and after that, and the start of the next."""
    loader = build(name, dataset)
    list(loader)
    batches = iter(loader)
    before = listed(next(batches) for _ in range(4))
    state, after = loader.state_dict(), listed(batches)
    return {"state": state, "before": before, "after": after, "next": listed(loader)[:3]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = [f"{json.dumps(name)}: {json.dumps(record(name, Files(folder)))}" for name in ORDERS]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
