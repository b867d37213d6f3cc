"""Writes and reads label tables."""

from fastload.packing.options import PackSourceOptions
from fastload.packing.sources.factory import read_source


def write_and_read_table(root, data, files=("a.jpg", "b.jpg", "c.jpg"), name="rows.csv", **options):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()
    (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_source(root / name, PackSourceOptions(**options))
