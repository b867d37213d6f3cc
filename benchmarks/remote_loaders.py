"""The loaders of the S3 benchmark. As a program, it runs one of them and prints each epoch's results."""

import contextlib
import importlib
import io
import json
import math
import os
import sys
import time

from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import fastload
from benchmarks import third_party_loaders, workloads
from benchmarks.seaweed import BUCKET

BATCH_SIZE = 64


def create_s3_client(endpoint):
    import boto3
    from botocore.config import Config

    settings = Config(max_pool_connections=16, signature_version="s3v4")
    return boto3.session.Session().client("s3", endpoint_url=endpoint, config=settings)


class BotoImageDataset(Dataset):
    """A typical handwritten S3 dataset."""

    def __init__(self, endpoint):
        pages = (
            create_s3_client(endpoint)
            .get_paginator("list_objects_v2")
            .paginate(Bucket=BUCKET, Prefix="folder/")
        )
        self.keys = [entry["Key"] for page in pages for entry in page["Contents"]]
        self.endpoint, self.client, self.transform = endpoint, None, workloads.create_training_transform()

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        self.client = self.client or create_s3_client(self.endpoint)
        data = self.client.get_object(Bucket=BUCKET, Key=self.keys[index])["Body"].read()
        return self.transform(Image.open(io.BytesIO(data)).convert("RGB")), index


def create_local_pack_loader(path, **arguments):
    dataset = fastload.PackedImageFolder(path, workloads.create_training_transform())
    return fastload.DataLoader(dataset, shuffle=True, **arguments)


def create_remote_factory(dataset_class, name):
    def create_loader(endpoint, **arguments):
        options = {"endpoint_url": endpoint}
        dataset = dataset_class(
            f"s3://{BUCKET}/{name}", workloads.create_training_transform(), storage_options=options
        )
        rank = os.environ.get("BENCHMARK_RANK")
        sampling_arguments = (
            {"sampler": DistributedSampler(dataset, 2, int(rank))} if rank else {"shuffle": True}
        )
        return fastload.DataLoader(dataset, **sampling_arguments, **arguments)

    return create_loader


def create_boto_factory(loader_class, **options):
    return lambda endpoint, **arguments: loader_class(
        BotoImageDataset(endpoint), shuffle=True, **arguments, **options
    )


def create_webdataset_loader(endpoint, **arguments):
    client = create_s3_client(endpoint)
    keys = (
        {"Bucket": BUCKET, "Key": f"tars/{shard:02}.tar"} for shard in range(third_party_loaders.SHARD_COUNT)
    )
    return third_party_loaders.create_tar_shard_loader(
        [client.generate_presigned_url("get_object", key) for key in keys], **arguments
    )


def _read_encoded_sample(sample):
    with open(sample[0], "rb") as file:
        return file.read(), sample[1]


def write_litdata_chunks(directory, destination):
    import litdata
    from torchvision.datasets import ImageFolder

    litdata.optimize(
        _read_encoded_sample,
        ImageFolder(directory).samples,
        str(destination),
        chunk_bytes="64MB",
        num_workers=1,
    )


def _decode_sample(sample, transform=workloads.create_training_transform()):  # noqa: B008
    return transform(Image.open(io.BytesIO(sample[0])).convert("RGB")), sample[1]


def create_litdata_loader(endpoint, **arguments):
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"  # it has no option for that
    dataset = litdata.StreamingDataset(
        f"s3://{BUCKET}/litdata",
        cache_dir=os.environ["FASTLOAD_CACHE_DIR"],
        shuffle=True,
        storage_options={"endpoint_url": endpoint},
        transform=_decode_sample,
    )
    return litdata.StreamingDataLoader(dataset, **arguments)


LOADER_FACTORIES = {
    "fastload, local pack": create_local_pack_loader,
    "fastload, pack": create_remote_factory(fastload.PackedImageFolder, "pack"),
    "litdata": create_litdata_loader,
    "WebDataset": create_webdataset_loader,
    "torch, boto3 Dataset": create_boto_factory(DataLoader),
    "fastload, boto3 Dataset, 16 threads": create_boto_factory(fastload.DataLoader, fetch_threads=16),
    "fastload, folder": create_remote_factory(fastload.ImageFolder, "folder"),
}


def main(loader_name, location, workers):
    """Runs one epoch for each line of stdin, which gives the epoch's time limit in seconds."""
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # third-party loaders print to stdout
    for library in (
        "s3fs",
        "boto3",
        *{loader_name.lower()} & {"litdata", "webdataset"},
    ):  # imports are not timed
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    start = time.perf_counter()
    loader = LOADER_FACTORIES[loader_name](location, batch_size=BATCH_SIZE, num_workers=int(workers))
    open_seconds = time.perf_counter() - start
    print("ready", file=output)
    for line in sys.stdin:
        start, sample_count, first_batch_seconds = time.perf_counter(), 0, math.inf
        for images, _ in loader:
            sample_count, seconds = sample_count + len(images), time.perf_counter() - start
            first_batch_seconds = min(first_batch_seconds, seconds)
            # Workers deliver in bursts, so a truncated run ends after a whole round of batches.
            if seconds > float(line) and sample_count % (BATCH_SIZE * int(workers)) == 0:
                break
        print(
            json.dumps(
                {"rate": sample_count / seconds, "first": first_batch_seconds, "opening": open_seconds}
            ),
            file=output,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
