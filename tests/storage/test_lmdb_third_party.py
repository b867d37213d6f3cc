import os
import pickle
from contextlib import nullcontext

import lmdb
import msgpack
import msgpack_numpy
import numpy as np
import pytest
from torch.utils.data import default_collate
from torchvision import transforms

from fastload import FastDataLoader, LMDBImageFolder, pack
from tests.helpers.sample_data import create_image, encode_image

IMAGES = [np.asarray(create_image(20, 30, seed)) for seed in range(12)]
FILES = [encode_image(create_image(20, 30, seed), "PNG") for seed in range(12)]


def write_lmdb(path, items, subdir=True):
    with lmdb.open(str(path), subdir=subdir) as environment, environment.begin(write=True) as transaction:
        for key, value in items.items():
            transaction.put(key, value)
    return path


def create_folder2lmdb_items(dump, label=int, images=FILES):
    rows = {b"%d" % n: dump((image, label(n))) for n, image in enumerate(images)}
    return {**rows, b"__keys__": dump(list(rows)), b"__len__": dump(len(rows))}


def create_collated_items(dump, label, images=FILES):
    """Returns the items that a script writes when it iterates a DataLoader with `batch_size=1`."""
    batches = [default_collate([(image, n)]) for n, image in enumerate(images)]
    rows = {
        b"%d" % n: dump((x if images is FILES else x.numpy(), label(y))) for n, (x, y) in enumerate(batches)
    }
    return {**rows, b"__keys__": dump(list(rows)), b"__len__": dump(len(rows))}


def dump_msgpack_numpy(value):
    return msgpack.dumps(value, default=msgpack_numpy.encode)


def encode_caffe_datum(data, label, encoded):
    size = bytes([len(data) & 127 | 128, len(data) >> 7])
    return bytes([8, 3, 16, 20, 24, 30, 34]) + size + data + bytes([40, label, 56, encoded])


LAYOUTS = {
    "pickle": create_folder2lmdb_items(pickle.dumps),
    "old pickle": create_folder2lmdb_items(lambda value: pickle.dumps(value, 2), np.int64),
    "pickled arrays": create_folder2lmdb_items(pickle.dumps, np.int32, IMAGES),
    "protocol 5": create_folder2lmdb_items(lambda value: pickle.dumps(value, 5), int, IMAGES),
    "protocol 1": create_folder2lmdb_items(lambda value: pickle.dumps(value, 1)),
    "msgpack": create_folder2lmdb_items(msgpack.dumps),
    "msgpack-numpy": create_folder2lmdb_items(dump_msgpack_numpy, np.int64, IMAGES),
    "collated": create_collated_items(pickle.dumps, lambda label: label.numpy()),
    "collated tensors": create_collated_items(pickle.dumps, lambda label: label),
    "collated arrays": create_collated_items(dump_msgpack_numpy, lambda label: label.numpy(), IMAGES),
    "collated msgpack": create_collated_items(dump_msgpack_numpy, lambda label: label.numpy()),
    "a length as text": {**{b"%d" % n: pickle.dumps((x, n)) for n, x in enumerate(FILES)}, b"__len__": b"12"},
    "stylegan2": {**{b"256-%05d" % n: file for n, file in enumerate(FILES)}, b"length": b"12"},
    "stylegan2 with no size": {**{b"%d" % n: file for n, file in enumerate(FILES)}, b"length": b"12"},
    "only a length": {
        key: value for key, value in create_folder2lmdb_items(pickle.dumps).items() if key != b"__keys__"
    },
    "caffe": {
        b"%08d_x" % n: encode_caffe_datum(x[:, :, ::-1].transpose(2, 0, 1).tobytes(), n, 0)
        for n, x in enumerate(IMAGES)
    },
    "caffe encoded": {b"%08d_x" % n: encode_caffe_datum(file, n, 1) for n, file in enumerate(FILES)},
    "lsun": {b"%040x" % n: file for n, file in enumerate(FILES)},
    "ocr": {
        b"num-samples": b"12",
        **{b"image-%09d" % (n + 1): file for n, file in enumerate(FILES)},
        **{b"label-%09d" % (n + 1): f"wörd{n}".encode() for n in range(12)},
    },
}
LABELS = {
    **dict.fromkeys(["lsun", "stylegan2", "stylegan2 with no size"], [0] * 12),
    "ocr": [f"wörd{n}" for n in range(12)],
}


@pytest.mark.parametrize("subdir", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_known_layout_is_detected(tmp_path, layout, subdir):
    dataset = LMDBImageFolder(write_lmdb(tmp_path / "db", LAYOUTS[layout], subdir), transforms.PILToTensor())
    ((images, labels),) = FastDataLoader(pickle.loads(pickle.dumps(dataset)), 12, num_workers=1)
    np.testing.assert_array_equal(images.permute(0, 2, 3, 1), IMAGES)
    assert list(labels) == dataset.targets == LABELS.get(layout, list(range(12)))


def test_unknown_layout_error_lists_keys(tmp_path):
    with pytest.raises(ValueError, match=r"first keys are \[b'apple', b'pear'\]"):
        LMDBImageFolder(write_lmdb(tmp_path / "db", {b"apple": b"1", b"pear": b"2"}))


def test_pickle_cannot_execute_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dataset = LMDBImageFolder(
        write_lmdb(tmp_path / "db", {**LAYOUTS["pickle"], b"3": pickle.dumps((MkdirOnUnpickle(), 0))})
    )
    with pytest.raises(ValueError, match=r"Sample 3 .* only plain data is allowed"):
        dataset[3]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [0, 100, 20_000])
def test_truncated_file_raises(tmp_path, size):
    os.truncate(write_lmdb(tmp_path / "db", LAYOUTS["lsun"]) / "data.mdb", size)
    with pytest.raises(ValueError, match=r"data\.mdb"):
        LMDBImageFolder(tmp_path / "db")


@pytest.mark.parametrize("engine", [{}, {"lib_version": 1}], ids=["0.9", "1.0"])
def test_complete_file_may_omit_trailing_free_pages(tmp_path, engine):
    if engine:
        pytest.importorskip("lmdb", "3")
    with lmdb.open(str(tmp_path / "db"), sync=False, **engine) as environment:
        for key, value in [*create_folder2lmdb_items(pickle.dumps).items()] * 2:
            with environment.begin(write=True) as transaction:
                transaction.put(key, value)
        with environment.begin(write=True) as transaction:
            transaction.put(b"scratch", bytes(4 << 20))
            transaction.delete(b"scratch")
        required_bytes = environment.info()["last_pgno"] * environment.stat()["psize"]
    size = os.path.getsize(tmp_path / "db/data.mdb")
    assert size < required_bytes
    assert len(LMDBImageFolder(tmp_path / "db")) == len(FILES)
    os.truncate(tmp_path / "db/data.mdb", size - 4096)
    with pytest.raises(ValueError, match=r"truncated|cannot be opened"):
        LMDBImageFolder(tmp_path / "db")


def test_native_records_have_checksums_and_byte_ranges(photo_directory, tmp_path):
    pack(photo_directory, tmp_path / "db", format="lmdb")
    path, offset, length = LMDBImageFolder(tmp_path / "db").byte_ranges(0)[0]
    assert os.listdir(tmp_path / "db") == ["data.mdb"]  # no lock file, so read-only media work
    with open(path, "r+b") as file:
        file.seek(offset)
        assert file.read(length) == (photo_directory / "class0/0000.JPEG").read_bytes()
        file.seek(offset + 700)
        file.write(b"oops")
    with pytest.raises(ValueError, match=r"Sample 0 .* fails its checksum"):
        LMDBImageFolder(tmp_path / "db")[0]


def test_resolution_selects_stylegan2_size(tmp_path):
    larger = {b"1024-%05d" % n: file for n, file in enumerate(FILES[::-1])}
    path = write_lmdb(tmp_path / "db", {**LAYOUTS["stylegan2"], **larger})
    for resolution in (None, 64):
        with pytest.raises(ValueError, match=r"sizes \[256, 1024\]. Choose one with resolution="):
            LMDBImageFolder(path, resolution=resolution)
    dataset = pickle.loads(pickle.dumps(LMDBImageFolder(path, np.asarray, resolution=1024)))
    np.testing.assert_array_equal([image for image, _ in dataset], IMAGES[::-1])


@pytest.mark.parametrize(("layout", "order"), [("caffe", "RGB"), ("pickled arrays", "BGR")])
def test_channel_order_overrides_default(tmp_path, layout, order):
    dataset = LMDBImageFolder(write_lmdb(tmp_path / "db", LAYOUTS[layout]), np.asarray, channel_order=order)
    np.testing.assert_array_equal(dataset[3][0], IMAGES[3][:, :, ::-1])


INVALID_LAYOUTS = {
    "a count among images": {**LAYOUTS["lsun"], b"count": b"12"},
    "one key too many": {**LAYOUTS["pickle"], b"__keys__": pickle.dumps([b"%d" % n for n in range(13)])},
    "triples": create_folder2lmdb_items(
        lambda value: pickle.dumps((*value, 0) if type(value) is tuple else value)
    ),
    "float images": create_folder2lmdb_items(pickle.dumps, int, [image / 255 for image in IMAGES]),
    "no images": create_folder2lmdb_items(pickle.dumps, int, [b"text"] * 3),
    "no labels": {key: value for key, value in LAYOUTS["ocr"].items() if not key.startswith(b"label")},
    "a length with other keys": {b"length": b"2", b"data-00000": b"x", b"data-00001": b"y"},
}


@pytest.mark.parametrize("layout", INVALID_LAYOUTS)
def test_invalid_layout_raises_on_open(tmp_path, layout):
    with pytest.raises(ValueError, match="The layout of"):
        LMDBImageFolder(write_lmdb(tmp_path / "db", INVALID_LAYOUTS[layout]))


def test_complete_file_may_end_before_last_page(tmp_path):
    short_file_count = 0
    for trial in range(12):
        with lmdb.open(path := str(tmp_path / str(trial)), map_size=1 << 26) as environment:
            for number, file in enumerate(FILES):
                with environment.begin(write=True) as transaction:
                    transaction.put(b"%02d" % number, file)
            with environment.begin(write=True) as transaction:
                transaction.put(b"99", bytes(20_000 * 2**trial // 8))
                transaction.delete(b"99")
            required_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        short_file_count += os.path.getsize(f"{path}/data.mdb") < required_bytes
        assert len(list(LMDBImageFolder(path))) == 12
    assert short_file_count


def test_database_already_open_in_process(tmp_path):
    environment = lmdb.open(str(path := write_lmdb(tmp_path / "db", LAYOUTS["lsun"])), readonly=True)
    should_raise = int(lmdb.__version__.partition(".")[0]) >= 2
    with pytest.raises(ValueError, match=r"already open.*env\.close\(\)") if should_raise else nullcontext():
        assert len(LMDBImageFolder(path)) == 12
    environment.close()
    assert len(LMDBImageFolder(path)) == 12
