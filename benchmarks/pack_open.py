"""Measures the size of a lossless pack, and the time and memory to open a pack of ten million samples."""

import time
import tracemalloc

import numpy as np

from benchmarks import data, harness
from fastload import PackedImageFolder
from fastload.storage.formats.index import ENTRY_DTYPE, compute_record_checksum, encode_index
from fastload.storage.formats.pack import PackWriter

SAMPLE_COUNT = 10_000_000


def write_large_pack(root):
    """Writes a valid pack whose entries all point to one small image."""
    root.mkdir()
    writer, image = PackWriter(root), data.generate_jpeg(0, 8, 8, 75, "4:2:0")
    entries = np.zeros(SAMPLE_COUNT, ENTRY_DTYPE)
    entries["offset"], entries["length"] = writer.append_records([(0, image)])[0][1], len(image)
    entries["checksum"] = np.fromiter(
        (compute_record_checksum(image, index, 0, 0) for index in range(SAMPLE_COUNT)), "u8"
    )
    metadata = {
        "shuffled": True,
        "max_side": None,
        "quality": None,
        "classes": [["a", 0]],
        **writer.finalize_shards(0),
    }
    writer.write_index(
        encode_index(entries, np.arange(SAMPLE_COUNT), [f"a/{n}.jpg" for n in range(SAMPLE_COUNT)], metadata)
    )


def get_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def main():
    source = data.prepare_photos(3000, harness.create_argument_parser(__doc__).parse_args().photos)
    size_ratio = get_directory_bytes(data.prepare_pack(source)) / get_directory_bytes(source)
    print(f"The pack is {size_ratio:.3f} times the size of its source.")
    path = data.build_once("ten-million.pack", write_large_pack)
    tracemalloc.start()
    start = time.perf_counter()
    dataset = PackedImageFolder(path)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    dataset[-1]
    print(f"Opening {len(dataset):,} samples took {1000 * seconds:.1f} ms and {peak / 1000:.0f} kB.")


if __name__ == "__main__":
    main()
