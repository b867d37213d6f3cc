"""Each cached decoder returns the same results as with torch, including flags, and later epochs hit."""

import functools
import io
import os
import warnings
from collections import OrderedDict

import cv2
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image, ImageFile, PngImagePlugin, features
from torchvision import transforms as T
from torchvision.io import decode_image

from fastload import FastDataLoader
from fastload.cache import memoize, store
from fastload.system.content_hash import compute_content_hash
from fastload.tracing.decoders import files, pillow_files
from tests.helpers.oracle import assert_same_batches, assert_same_run, get_counters
from tests.helpers.sample_data import create_image

pytestmark = [pytest.mark.cached, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

FILE_COUNT = 3


@pytest.fixture(autouse=True)
def make_every_decode_cacheable(monkeypatch):
    """Makes cache reads free, so that no test depends on the machine's speed."""
    monkeypatch.setattr(store, "_READ_OVERHEAD_SECONDS", 0)
    monkeypatch.setattr(store, "_READ_SECONDS_PER_BYTE", 0)


def describe_and_overwrite(value):
    """Returns everything observable about `value`, then overwrites it in place, as a script may."""
    if isinstance(value, np.ndarray):
        description = value.copy(), value.strides, str(value.flags), type(value.base)
        value[...] = 1
    elif isinstance(value, torch.Tensor):
        description = value.clone(), value.stride(), value.storage_offset(), value.untyped_storage().nbytes()
        value.detach().fill_(1)
    elif isinstance(value, Image.Image):
        value.load()
        description = (
            value.tobytes(),
            value.mode,
            value.size,
            value.getpalette(),
            repr(value.info),
            value.readonly,
        )
        value.paste(1, (0, 0, 9, 9))
    elif isinstance(value, dict):
        description = (
            list(value),
            describe_and_overwrite(list(value.values())),
            getattr(value, "__dict__", None),
        )
    else:
        description = (
            [describe_and_overwrite(item) for item in value] if isinstance(value, list | tuple) else value
        )
    return type(value), description


class FileDataset:
    def __init__(self, load, paths):
        self.load, self.paths = load, paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return describe_and_overwrite(self.load(self.paths[index]))


def write_files(directory, suffix, write_file):
    paths = [str(directory / f"{index}.{suffix}") for index in range(FILE_COUNT)]
    for index, path in enumerate(paths):
        write_file(path, index)
    return paths


def count_hits_per_file(load, paths, **keywords):
    """Runs 4 epochs and returns the cache hits per file. Only epochs 3 and 4 can hit."""
    loader = assert_same_batches(
        FileDataset(load, paths), FILE_COUNT, epoch_count=4, collate_fn=list, **keywords
    )
    return get_counters(loader)["decode_cache_hits"] / len(paths)


def load_from_open_file(load, path):
    with open(path, "rb") as file:
        return describe_and_overwrite(load(file)), file.tell()


def load_from_bytes_io(load, path):
    with open(path, "rb") as file:
        return describe_and_overwrite(load(stream := io.BytesIO(file.read()))), stream.tell()


parametrize_input_type = pytest.mark.parametrize(
    "call_with_input",
    [lambda load, path: load(path), load_from_open_file, load_from_bytes_io],
    ids=["path", "file", "bytes"],
)


def write_images(directory, suffix, mode="RGB", **options):
    return write_files(
        directory, suffix, lambda path, n: create_image(190, 200, n).convert(mode).save(path, **options)
    )


def create_trailing_text():
    (info := PngImagePlugin.PngInfo()).add(b"tEXt", b"Author\0late", after_idat=True)
    return info


def create_orientation_exif(orientation=6):
    (exif := Image.Exif())[0x0112] = orientation
    return exif


@parametrize_input_type
@pytest.mark.parametrize(
    ("suffix", "mode", "options"),
    [
        *(
            ("png", mode, {"pnginfo": create_trailing_text()})
            for mode in ("RGB", "L", "P", "RGBA", "1", "LA", "I;16")
        ),
        ("jpg", "RGB", {"progressive": True}),
        ("jpg", "CMYK", {}),
        ("webp", "RGB", {}),
        ("webp", "RGBA", {"lossless": True}),
        ("tif", "RGB", {"compression": "tiff_lzw"}),
        ("tif", "F", {"compression": "tiff_adobe_deflate"}),
        ("tif", "L", {"compression": "tiff_lzw", "exif": create_orientation_exif()}),
        ("gif", "P", {}),
        *[("avif", "RGB", {"speed": 10})] * ("avif" in features.get_supported()),
    ],
)
def test_pillow_formats_are_cached(tmp_path, call_with_input, suffix, mode, options):
    paths = (
        write_images(tmp_path, suffix, mode.replace("I;16", "I"), **options)
        if mode != "I;16"
        else write_files(
            tmp_path,
            suffix,
            lambda path, n: Image.fromarray(
                np.asarray(create_image(90, 99, n))[..., 0] * np.uint16(257)
            ).save(path),
        )
    )
    Image.init()
    assert count_hits_per_file(functools.partial(call_with_input, Image.open), paths) == 2


@pytest.mark.parametrize("suffix", ["webp", "tif", "gif", "png"])
def test_every_frame_of_a_multiframe_file_matches(tmp_path, suffix):
    def write_file(path, index):
        first_frame, *other_frames = (create_image(60, 70, 3 * index + frame) for frame in range(3))
        first_frame.save(path, save_all=True, append_images=other_frames, compression="tiff_lzw")

    def load(path):
        with Image.open(path) as image:
            return [(image.seek(frame), image.convert("RGB")) for frame in (0, 2, 1, 0)]

    count_hits_per_file(load, write_files(tmp_path, suffix, write_file))


def test_tiff_with_deleted_orientation_matches(tmp_path):
    def load(path):
        del (image := Image.open(path)).getexif()[0x0112]
        return image, Image.open(path)

    assert (
        count_hits_per_file(
            load, write_images(tmp_path, "tif", compression="tiff_lzw", exif=create_orientation_exif(3))
        )
        == 2
    )


@pytest.mark.parametrize("orientation", [1, 3, 8])
def test_tiff_with_modified_orientation_matches(tmp_path, orientation):
    def load_edited_and_original(path):
        (image := Image.open(path)).getexif()[0x0112] = orientation
        image.load()
        return image.im.size, bytes(image.getchannel(0).im), Image.open(path)

    paths = write_images(tmp_path, "tif", compression="tiff_lzw", exif=create_orientation_exif(6))
    assert count_hits_per_file(load_edited_and_original, paths) == 2


def test_multipage_tiff_is_not_fully_read_for_one_page(tmp_path, monkeypatch):
    def load(page):
        with Image.open(path) as image:
            image.seek(page)
            return np.array(image)

    path, page, reads = tmp_path / "stack.tif", create_image(60, 70, 0), []
    page.save(path, save_all=True, append_images=[page] * 5, compression="tiff_lzw")
    monkeypatch.setattr(
        pillow_files, "read_file_contents", lambda file: reads.append(1) or files.read_file_contents(file)
    )
    assert count_hits_per_file(load, range(1, 6)) == 0 and not reads

    nbytes = path.stat().st_size
    monkeypatch.setattr(memoize, "estimate_read_seconds", lambda size: 60 * (size >= nbytes))
    assert count_hits_per_file(load, [0]) == 0 and not reads


def test_draft_does_not_use_the_full_size_entry(tmp_path):
    def load(path):
        (draft := Image.open(path)).draft("L", (50, 40))
        return draft, Image.open(path)

    assert count_hits_per_file(load, write_images(tmp_path, "jpg", progressive=True)) == 2


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_truncated_file_raises_after_load_truncated_images_is_cleared(tmp_path, monkeypatch, suffix):
    paths = write_images(tmp_path, suffix)
    os.truncate(paths[0], os.path.getsize(paths[0]) // 2)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert count_hits_per_file(Image.open, paths) > 1
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    with pytest.raises(OSError, match="truncated"):
        list(FastDataLoader(FileDataset(Image.open, paths), collate_fn=list))


def test_png_crop_reads_only_its_rows(tmp_path, monkeypatch):
    transform, read_sizes, read = (
        T.Compose([T.RandomCrop(16), T.ToTensor()]),
        [],
        store.DecodeCache.read_entry,
    )

    def record_read(cache, entry, start, buffers):
        read_sizes.append(buffers[0].nbytes)
        return read(cache, entry, start, buffers)

    monkeypatch.setattr(store.DecodeCache, "read_entry", record_read)
    assert (
        count_hits_per_file(
            lambda path: transform(Image.open(path).convert("RGB")), write_images(tmp_path, "png")
        )
        == 2
    )
    assert set(read_sizes) == {16 * 200 * 3}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("load", "calls"),
    [
        (lambda path: [cv2.imread(path), cv2.imread(path, cv2.IMREAD_GRAYSCALE)], 2),
        (lambda path: cv2.imdecode(np.fromfile(path, np.uint8), flags=cv2.IMREAD_UNCHANGED), 1),
        (decode_image, 1),
        (lambda path: decode_image(path, "RGB_ALPHA" if path[-3:] != "jpg" else "GRAY"), 1),
    ],
    ids=["imread", "imdecode", "decode_image", "another mode"],
)
def test_opencv_and_torchvision_decodes_are_cached(tmp_path, suffix, load, calls):
    # A lazy result is read more than once.
    assert count_hits_per_file(load, write_images(tmp_path, suffix)) >= 2 * calls


@pytest.mark.parametrize("has_disk", [True, False])
def test_cache_works_without_memfd_create_and_rwf_nowait(tmp_path, monkeypatch, has_disk):
    for name in ("memfd_create", "RWF_NOWAIT"):
        monkeypatch.delattr(os, name, raising=False)
    if not has_disk:
        monkeypatch.setattr("fastload.cache.factory._find_local_directory", lambda: None)
    paths = write_images(tmp_path, "png")
    dataset = FileDataset(lambda path: cv2.imread(path), paths)
    loader = FastDataLoader(dataset, FILE_COUNT, collate_fn=list, decode_cache_bytes=1 << 26)
    expected = compute_content_hash([[describe_and_overwrite(cv2.imread(path)) for path in paths]])
    assert [compute_content_hash(list(loader)) for _ in range(4)] == [expected] * 4
    assert get_counters(loader)["decode_cache_hits"] == 2 * len(paths)


def test_opencv_warnings_and_failures_repeat_in_every_epoch(tmp_path, capfd):
    truncated, empty, missing = paths = write_images(tmp_path, "jpg")
    os.truncate(truncated, os.path.getsize(truncated) // 2)
    os.truncate(empty, 0)
    os.unlink(missing)
    assert count_hits_per_file(cv2.imread, paths) == 0
    assert capfd.readouterr().err.count("Premature end") == 2 * 4


def test_python_warning_repeats_in_every_epoch(tmp_path):
    def write_file(path, index):
        torch.save({"x": torch.full((9,), index)}, path, pickle_protocol=3)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert count_hits_per_file(torch.load, write_files(tmp_path, "pt", write_file)) == 0
    assert sum("pickle protocol" in str(warning.message) for warning in caught) == 2 * 4 * FILE_COUNT


ARRAYS = [
    np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    np.asfortranarray(np.arange(12).reshape(3, 4)),
    np.arange(5, dtype=">i2"),
    np.array([True, False]),
    np.array(3.5),
    np.empty((0, 3)),
    np.array(["a", "bc"]),
    np.zeros(2, "i4, f8"),
]


def test_npy_files_are_read_directly(tmp_path):
    paths = [tmp_path / f"{index}.npy" for index in range(len(ARRAYS))]
    for path, array in zip(paths, ARRAYS, strict=True):
        np.save(path, array)
    loader = assert_same_batches(FileDataset(np.load, paths), len(paths), collate_fn=list)
    assert get_counters(loader)["native"] == {"read_npy": 4}
    assert_same_batches(
        FileDataset(lambda path: type(np.load(path, mmap_mode="r")), paths[:2]), collate_fn=list
    )
    os.truncate(paths[0], 140)
    with pytest.raises(ValueError, match=r"read all data|reshape"):
        list(FastDataLoader(FileDataset(np.load, paths), collate_fn=list))


@parametrize_input_type
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members_are_cached(tmp_path, call_with_input, save):
    def write_file(path, index):
        save(
            path,
            *(np.full_like(array, index + 1) for array in ARRAYS[:3]),
            objects=np.array([{}]),
            table=ARRAYS[-1],
        )

    def load(file):
        with np.load(file, allow_pickle=True) as arrays:
            return [arrays[name] for name in arrays.files], "x" in arrays

    assert (
        count_hits_per_file(
            lambda path: call_with_input(load, path)[0], write_files(tmp_path, "npz", write_file)
        )
        == 2 * 3
    )


@parametrize_input_type
def test_saved_tensors_keep_their_structure_and_shared_storage(tmp_path, call_with_input):
    def write_file(path, index):
        base, state = torch.arange(24.0).reshape(4, 6) + index, OrderedDict(empty=torch.empty(0, 2))
        state._metadata = {"version": 1}
        torch.save(
            {"part": base[1:, ::2], "whole": base.T, 3: (base.bfloat16(), None, "a", state, base.shape)},
            path,
        )

    load = functools.partial(torch.load, map_location="cpu")
    assert (
        count_hits_per_file(functools.partial(call_with_input, load), write_files(tmp_path, "pt", write_file))
        == 2
    )


class BuildCounter:
    build_count = 0

    def __reduce__(self):
        return BuildCounter.build, ()

    @staticmethod
    def build():
        BuildCounter.build_count += 1
        return 7


@pytest.mark.parametrize(
    "value", [BuildCounter(), torch.ones(3, requires_grad=True), torch.nn.Parameter(torch.ones(2))]
)
def test_values_other_than_plain_data_are_not_cached(tmp_path, value):
    paths, before = (
        write_files(tmp_path, "pt", lambda path, index: torch.save([value, index], path)),
        BuildCounter.build_count,
    )
    assert count_hits_per_file(functools.partial(torch.load, weights_only=False), paths) == 0
    assert BuildCounter.build_count - before == isinstance(value, BuildCounter) * 2 * 4 * FILE_COUNT


def write_audio_files(directory):
    noise = np.random.default_rng(0).uniform(-1, 1, (FILE_COUNT, 4000, 2))
    return write_files(directory, "flac", lambda path, index: soundfile.write(path, noise[index], 8000))


@parametrize_input_type
def test_whole_audio_reads_are_cached(tmp_path, call_with_input):
    def load(path):
        calls = {}, {"dtype": "int16"}, {"start": 5, "frames": 9}
        return [call_with_input(functools.partial(soundfile.read, **options), path) for options in calls]

    assert count_hits_per_file(load, write_audio_files(tmp_path)) == 2 * 2


def test_path_and_file_object_calls_have_separate_entries(tmp_path):
    def load_with_each_input_type(load, path):
        return load(path), load_from_open_file(load, path), load_from_bytes_io(load, path)

    tensors = write_files(tmp_path, "pt", lambda path, index: torch.save(torch.full((2, 9), index), path))
    assert count_hits_per_file(functools.partial(load_with_each_input_type, torch.load), tensors) >= 2 * 3
    assert (
        count_hits_per_file(
            functools.partial(load_with_each_input_type, soundfile.read), write_audio_files(tmp_path)
        )
        >= 2 * 3
    )


@pytest.mark.parametrize("keywords", [{"num_workers": 2}, {"num_workers": 0}])
def test_file_rewritten_with_the_same_size_and_mtime_is_decoded_again(tmp_path, keywords):
    def write_file(index):
        torch.save(torch.full((99,), index), path)
        os.utime(path, (1, 1))

    def script(Loader):
        loader = Loader(FileDataset(torch.load, [path]), collate_fn=list, **keywords)
        return [(write_file(index), list(loader)) for index in (1, 1, 1, 2, 2, 1)]

    path = tmp_path / "a.pt"
    assert_same_run(script)


@pytest.mark.parametrize("reads_per_epoch", [1, 3])
def test_file_rewritten_in_every_epoch_is_stored_again_only_once_it_is_stable(tmp_path, reads_per_epoch):
    path = tmp_path / "a.pt"
    loader = FastDataLoader(
        FileDataset(lambda path: torch.load(path), [path] * reads_per_epoch), collate_fn=list
    )
    for version in range(8):
        torch.save(torch.full((99,), version), path)
        list(loader)
    counters = get_counters(loader)
    assert counters["decode_cache_stores"] == (1 if reads_per_epoch == 1 else 2)
    for _ in range(2):
        list(loader)
    assert get_counters(loader)["decode_cache_stores"] == counters["decode_cache_stores"] + 1
    assert get_counters(loader)["decode_cache_hits"] > counters["decode_cache_hits"]


def test_fetch_threads_use_the_cache(tmp_path):
    loader = FastDataLoader(
        FileDataset(soundfile.read, write_audio_files(tmp_path)), FILE_COUNT, collate_fn=list, fetch_threads=2
    )
    for _ in range(4):
        list(loader)
    assert get_counters(loader)["decode_cache_hits"]


def test_fast_decodes_are_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_READ_OVERHEAD_SECONDS", 60)
    memoized_calls, run_call = [], memoize.DecodeMemoizer.run_call
    monkeypatch.setattr(
        memoize.DecodeMemoizer,
        "run_call",
        lambda *arguments: memoized_calls.append(1) or run_call(*arguments),
    )
    loader = assert_same_batches(
        FileDataset(soundfile.read, write_audio_files(tmp_path) * 100), 300, collate_fn=list
    )
    assert len(memoized_calls) < 50 and "Decode cache" not in loader.report().to_dict()["fast_paths"]
