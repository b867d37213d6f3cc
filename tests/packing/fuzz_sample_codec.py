"""Fuzzes the record parser: `python -m tests.packing.fuzz_sample_codec SECONDS`.

It mutates the bytes and the msgpack structure of valid records. Each result must be decoded or rejected
quickly and with little memory.
"""

import collections
import random
import resource
import sys
import time
import warnings

import msgpack
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from fastload.storage.formats import sample_codec
from tests.helpers.sample_data import create_image, encode_image

EDGE_CASE_VALUES = [
    0,
    1,
    -1,
    255,
    2**31,
    2**40,
    2**63,
    2**64 - 1,
    0.5,
    None,
    True,
    "",
    "<f8",
    "<U999999999",
    "|O",
    "RGB",
    "P",
]
EDGE_CASE_VALUES += [
    "float32",
    "Mask",
    b"",
    b"\xff" * 9,
    [],
    [0],
    list(range(15)),
    msgpack.ExtType(1, b""),
    {},
]


def create_valid_records():
    images = [create_image(9, 7).convert(mode) for mode in ("1", "P", "RGB", "F")] + [
        Image.new("L", (90, 90))
    ]
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(9, 8))
    values = [
        *images,
        boxes,
        np.ones((2, 3)),
        np.int8(3),
        np.array(["a"]),
        torch.ones(2, 0),
        torch.ones(3),
        2**70,
        1j,
    ]
    values += [b"abc", bytearray(3), torch.Size([2]), {"a": [1, (2.0, None)], (1,): "x"}]
    file = sample_codec.OriginalImageFile(encode_image(create_image(9, 9)), "L", {})
    return [
        *map(sample_codec.encode_sample, [*values, values]),
        sample_codec.encode_sample([create_image(9, 9)], lambda _: file),
    ]


def mutate_structure(structure, rng):
    if not isinstance(structure, list) or not structure or rng.random() < 0.15:
        return rng.choice(
            [
                *EDGE_CASE_VALUES,
                rng.randrange(16),
                [0, structure] if rng.random() < 0.5 else [1, structure, structure],
            ]
        )
    index = rng.randrange(len(structure))
    return [
        *structure[:index],
        *[mutate_structure(structure[index], rng)] * rng.choice([0, 1, 1, 1, 2]),
        *structure[index + 1 :],
    ]


def mutate_record(record, rng):
    if rng.random() < 0.5:
        end = 4 + int.from_bytes(record[:4], "little")
        structure = msgpack.unpackb(record[4:end])
        for _ in range(rng.randint(1, 3)):
            structure = mutate_structure(structure, rng)
        return len(packed := msgpack.packb(structure)).to_bytes(4, "little") + packed + record[end:]
    data = bytearray(record)
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(min(len(data), rng.choice([40, len(data)])) or 1)
        data[offset : offset + rng.choice([0, 1, 1, 1, 8])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
    return bytes(data)


def run_fuzzer(seconds):
    warnings.simplefilter("ignore")
    records, rng, outcomes = create_valid_records(), random.Random(), collections.Counter()
    deadline, max_seconds = time.monotonic() + seconds, 0.0
    initial_max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    while time.monotonic() < deadline:
        record, start = mutate_record(rng.choice(records), rng), time.thread_time()
        try:
            sample_codec.decode_sample(record)
            outcomes["decoded"] += 1
        except sample_codec.MalformedRecordError:
            outcomes["rejected"] += 1
        except (OSError, SyntaxError, Image.DecompressionBombError):
            outcomes["rejected by Pillow"] += 1
        except BaseException:
            print(record)
            raise
        max_seconds = max(max_seconds, time.thread_time() - start)
    growth_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_max_rss) / 1000
    print(f"{dict(outcomes)}; the slowest took {max_seconds:.3f} s; peak memory grew by {growth_mb:.0f} MB")


if __name__ == "__main__":
    run_fuzzer(float(sys.argv[1]))
