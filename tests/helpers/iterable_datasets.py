"""Typical handwritten iterable datasets and samplers, and helpers to checkpoint and resume a loader."""

import io
import itertools
import random
import tarfile

import numpy as np
import torch
from torch import distributed
from torch.utils import data


def select_shard(items):
    """Returns the slice of `items` for this rank and worker."""
    if distributed.is_initialized():
        items = items[distributed.get_rank() :: distributed.get_world_size()]
    info = data.get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class TokenPackingDataset(data.IterableDataset):
    """Packs variable-length documents into rows. It has no state_dict, and uses every global RNG."""

    def __iter__(self):
        tokens = []
        for number in select_shard(range(13)):
            tokens += range(100 * number, 100 * number + 3 + 7 * (number % 2) + random.randrange(3))
            while len(tokens) >= 4:
                yield torch.tensor(tokens[:4]) + torch.randint(2, ()) + np.random.randint(2)
                del tokens[:4]


class StatefulCounterDataset(data.IterableDataset):
    """Saves its exact position and epoch in its state_dict."""

    def __init__(self):
        self.yielded_count = self.epoch_count = self.produced_count = 0

    def __iter__(self):
        for number in select_shard(range(37))[self.yielded_count :]:
            self.yielded_count, self.produced_count = self.yielded_count + 1, self.produced_count + 1
            yield number + 100 * self.epoch_count + random.random()
        self.yielded_count, self.epoch_count = 0, self.epoch_count + 1

    def state_dict(self):
        return {"yielded_count": np.int64(self.yielded_count), "epoch_count": torch.tensor(self.epoch_count)}

    def load_state_dict(self, state):
        self.yielded_count, self.epoch_count = int(state["yielded_count"]), int(state["epoch_count"])


class OneShotStateDataset(data.IterableDataset):
    """A loaded state applies to one iteration. After an iteration, the state stays at the end."""

    start_index = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.yielded_count, self.start_index = self.start_index, 0
        for number in select_shard(range(20))[self.yielded_count :]:
            self.yielded_count += 1
            yield number + 100 * self.epoch

    def state_dict(self):
        return {"yielded_count": self.yielded_count, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.start_index, self.epoch = state["yielded_count"], state["epoch"]


class LaggingStateDataset(StatefulCounterDataset):
    """Counts a sample only after yielding it, so resuming from its state would repeat one."""

    def __iter__(self):
        for number in select_shard(range(23))[self.yielded_count :]:
            yield number
            self.yielded_count += 1
        self.yielded_count = 0


class SelfIteratorDataset(data.IterableDataset):
    """A dataset that is its own iterator."""

    def __iter__(self):
        self.remaining = list(select_shard(range(21)))
        return self

    def __next__(self):
        if not self.remaining:
            raise StopIteration
        return self.remaining.pop()

    def state_dict(self):
        return {"remaining": self.remaining}

    def load_state_dict(self, state):
        self.remaining = state["remaining"]


class InPlaceShuffleDataset(data.IterableDataset):
    """Shuffles its list in place, so each epoch's order depends on all the earlier ones."""

    def __init__(self):
        self.numbers = list(range(18))

    def __iter__(self):
        random.shuffle(self.numbers)
        yield from select_shard(self.numbers)


def create_hugging_face_dataset(shuffle=True):
    import datasets
    from datasets.distributed import split_dataset_by_node

    dataset = datasets.Dataset.from_dict({"x": range(44)}).to_iterable_dataset(num_shards=4)
    dataset = dataset.shuffle(seed=3, buffer_size=6) if shuffle else dataset
    if distributed.is_initialized():
        dataset = split_dataset_by_node(dataset, distributed.get_rank(), distributed.get_world_size())
    return dataset


def write_shards(root):
    for shard in range(4):
        with tarfile.open(root / f"{shard}.tar", "w") as archive:
            for number in range(10 * shard, 11 * shard + 5):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(text := b"%d" % number)
                archive.addfile(member, io.BytesIO(text))
    return root


def create_webdataset(root):
    import webdataset

    settings = {"shardshuffle": 4, "detshuffle": True, "seed": 1, "nodesplitter": webdataset.split_by_node}
    shards = webdataset.WebDataset(f"{root}/{{0..3}}.tar", **settings)
    return shards.compose(webdataset.detshuffle(5, 2, seed=2)).decode().to_tuple("cls")


class BucketBatchSampler(data.Sampler):
    """Batches samples of similar length. It has no `__len__`, and shuffles its buckets in place."""

    def __init__(self, rng=None):
        self.buckets = [list(select_shard(range(start, 23, 3))) for start in range(3)]
        self.rng = rng

    def __iter__(self):
        batches = []
        for size, bucket in enumerate(self.buckets, 2):
            (self.rng or random).shuffle(bucket)
            batches += [bucket[start : start + size] for start in range(0, len(bucket), size)]
        for index in torch.randperm(len(batches)).tolist():
            yield batches[index]


class GroupingBatchSampler(data.BatchSampler):
    """Groups the indices of its inner sampler, and has no `set_epoch` of its own."""

    def __iter__(self):
        order = sorted(self.sampler, key=lambda index: index % 2)
        return (order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size))


def round_trip_state(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def iterate_with_states(loader, epoch_count=2, max_batches=None):
    """Yields each batch with the state after it, and None with the state after each whole epoch."""
    for epoch in range(loader.state_dict()["epoch"], epoch_count):
        getattr(loader.dataset, "set_epoch", int)(epoch)
        for batch in itertools.islice(loader, max_batches):
            yield repr(batch), loader.state_dict()
        yield None, loader.state_dict()


def extract_batches(recorded_steps):
    return [batch for batch, _ in recorded_steps if batch]
