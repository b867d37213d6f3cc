"""Run by test_distributed.py under torchrun: logs each step's samples, and is killed at a given step."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DistributedSampler

from fastload import ResumableDataLoader

SAMPLE_COUNT = 300


def main(root, batch_size, kill_step):
    torch.multiprocessing.set_start_method("fork")
    distributed.init_process_group("gloo")
    rank, world_size, dataset = distributed.get_rank(), distributed.get_world_size(), range(SAMPLE_COUNT)
    loaders = {
        name: ResumableDataLoader(
            dataset,
            batch_size,
            sampler=DistributedSampler(dataset),
            num_workers=1,
            block_shuffle=block_shuffle,
        )
        for name, block_shuffle in (("plain", False), ("blocks", True))
    }
    if (root / "checkpoint").exists():
        for name, state in torch.load(root / "checkpoint", weights_only=True).items():
            loaders[name].load_state_dict(state)
    distributed.barrier()
    for step, batches in enumerate(zip(*loaders.values(), strict=True), 1):
        with open(root / f"{rank}-of-{world_size}.jsonl", "a") as log:
            print(json.dumps([batch.tolist() for batch in batches]), file=log)
        if rank == 0:
            torch.save({name: loader.state_dict() for name, loader in loaders.items()}, root / "checkpoint")
        distributed.barrier()  # unequal batch counts would hang here
        if step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
