"""Samples of any structure round-trip through a pack with equal values and types."""

import collections
import io
import os
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchvision import datasets, transforms, tv_tensors

from fastload import FastDataLoader, LMDBImageFolder, PackedDataset, PackedImageFolder, pack
from fastload.cli.main import main
from fastload.storage.formats import sample_codec
from tests.helpers.oracle import assert_same, get_counters, limit_examples, run_epochs, seed_all
from tests.helpers.sample_data import Pair, create_image, encode_image
from tests.packing.round_trip import IMAGE_MODES, create_image_in_mode, describe_value, pack_and_open

TORCH_DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.int64,
    torch.bfloat16,
    torch.float32,
    torch.complex64,
]
DTYPES = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
    arrays.datetime64_dtypes(),
    arrays.unicode_string_dtypes(),
)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def create_tensor(shape, dtype):
    return (
        (torch.arange(float(np.prod(shape))).reshape(shape) * 1.7)
        .to(dtype)
        .permute(*reversed(range(len(shape))), *())
        if shape
        else torch.tensor(3).to(dtype)
    )


KEYS = st.one_of(st.text(), st.integers(), st.none(), st.binary(), st.tuples(st.integers()))
LEAVES = st.one_of(
    KEYS,
    st.booleans(),
    st.floats(),
    st.complex_numbers(),
    st.just("\udc80"),
    st.binary().map(bytearray),
    arrays.arrays(DTYPES, SHAPES).map(np.transpose),
    arrays.arrays(DTYPES, ()).map(lambda array: array[()]),
    st.builds(create_tensor, SHAPES, st.sampled_from(TORCH_DTYPES)),
    st.builds(create_image_in_mode, st.sampled_from(IMAGE_MODES), st.integers(1, 20), st.integers(1, 20)),
)
SAMPLES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@limit_examples(300)
@given(sample=SAMPLES)
def test_any_sample_round_trips(sample):
    assert describe_value(sample_codec.decode_sample(sample_codec.encode_sample(sample))) == describe_value(
        sample
    )


@limit_examples(25)
@given(dataset=st.lists(SAMPLES, min_size=1, max_size=5), is_iterable=st.booleans())
def test_any_dataset_round_trips(tmp_path, dataset, is_iterable):
    actual = pack_and_open(iter(dataset) if is_iterable else dataset, tmp_path / "pack")
    assert describe_value(list(actual)) == describe_value(dataset)


@pytest.mark.parametrize("text", [np.str_("a"), np.array(["a"]), np.array([["b", "a"]], ">U1")])
def test_invalid_unicode_string_is_rejected(text):
    record = sample_codec.encode_sample(text)
    assert np.array_equal(sample_codec.decode_sample(record), text)
    with pytest.raises(sample_codec.MalformedRecordError, match="not Unicode"):
        sample_codec.decode_sample(record[:-4] + b"\x7f" * 4)


@limit_examples(150)
@given(sample=SAMPLES, seed=st.integers())
def test_corrupt_record_is_rejected_or_decoded(sample, seed):
    valid_record, generator = sample_codec.encode_sample(sample), random.Random(seed)
    for _ in range(20):  # generating a sample costs far more than corrupting it
        record = bytearray(valid_record)
        record[generator.randrange(len(record))] ^= generator.randint(1, 255)
        try:
            sample_codec.encode_sample(sample_codec.decode_sample(bytes(record)))
        except (sample_codec.MalformedRecordError, Image.DecompressionBombError) as error:
            assert str(error)


@pytest.mark.parametrize(
    "structure",
    [
        b"\x92\x00" * 40 + b"\x01",
        b"\x92\x00" * 100_000 + b"\x01",
        b"\xdd\xff\xff\xff\xff",
        b"\x94\x09\xa3<f8\xcf" + (2**40).to_bytes(8) + b"\x02",
        b"\x92\x09\xa2|O",
        b"\x98\x0e\x00\xc3\xa3RGB\xce\x00\x00\x20\x00\xce\x00\x00\x20\x00\xc0\xc0",
    ],
    ids=["deep", "deeper", "long", "large", "objects", "decompression bomb"],
)
def test_record_exceeding_a_limit_is_rejected(structure):
    with pytest.raises(sample_codec.MalformedRecordError):
        sample_codec.decode_sample(len(structure).to_bytes(4, "little") + structure)


def test_torch_types_round_trip(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 8))
    values = [boxes, tv_tensors.Mask(torch.ones(2, 2)), torch.Size([2]), torch.ones(2, requires_grad=True)]
    sample = collections.OrderedDict(a=values, b=torch.tensor([1j]).conj(), c=2**80)
    assert describe_value(pack_and_open([sample], tmp_path / "pack")[0]) == describe_value(sample)


def test_decoded_arrays_are_writable(tmp_path):
    array, tensor = pack_and_open([(np.zeros(3), torch.zeros(3))], tmp_path / "pack")[0]
    array[0] = tensor[0] = 1
    assert array.flags.aligned and array.sum() == tensor.sum() == 1


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "is a set"),
        (Pair(1, 2), "is a Pair"),
        (np.array([None]), "is an array of dtype object"),
        (torch.eye(2).to_sparse(), "is a torch.sparse_coo tensor"),
    ],
)
def test_an_unsupported_value_names_its_field(tmp_path, value, message, skip_bad):
    with pytest.raises(TypeError, match=rf"Sample 1 cannot be packed: sample\['a'\]\[1\] {message}"):
        pack([0, {"a": (0, value)}], tmp_path / "pack", skip_bad=skip_bad)
    assert not os.listdir(tmp_path)


def test_self_referential_sample_is_rejected(tmp_path):
    (sample := []).append(sample)
    with pytest.raises(TypeError, match="nested more than 32 deep"):
        pack([sample], tmp_path / "pack")


class ImageOpeningDataset(Dataset):
    def __init__(self, root, load_image, repeats=1):
        self.paths, self.load_image = sorted(root.glob("*/*")) * repeats, load_image

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"image": self.load_image(self.paths[index]), "boxes": torch.full((2, 4), index)}


def load_in_with_block(path):
    with open(path, "rb") as file, Image.open(file) as image:
        return image.convert("RGB")


def load_and_paint(path):
    ImageDraw.Draw(image := Image.open(path)).point((0, 0), "red" if image.getpixel((0, 0)) != 0 else "blue")
    image.paste(image.rotate(180))
    return image


def load_draft(path):
    (image := Image.open(path)).draft("L", (image.width // 2 + 1, image.height // 3 + 1))
    return image


def load_without_info(path):
    (image := Image.open(path).convert("RGB")).info.clear()
    return image


PIXEL_PRESERVING_LOADERS = {
    "opened": Image.open,
    "converted": lambda path: Image.open(path).convert("L"),
    "from memory": lambda path: Image.open(io.BytesIO(path.read_bytes())).convert("RGB"),
    "in a block": load_in_with_block,
    "without its info": load_without_info,
}
PIXEL_MODIFYING_LOADERS = {
    "drawn on": load_and_paint,
    "drafted": load_draft,
    "flipped": lambda path: Image.open(path).transpose(0),
}


@pytest.mark.parametrize("load_image", [*PIXEL_PRESERVING_LOADERS, *PIXEL_MODIFYING_LOADERS])
def test_original_file_is_stored_only_if_pixels_match(large_photo_directory, tmp_path, load_image):
    source = ImageOpeningDataset(
        large_photo_directory, {**PIXEL_PRESERVING_LOADERS, **PIXEL_MODIFYING_LOADERS}[load_image]
    )
    actual = pack_and_open(source, tmp_path / "pack")
    assert describe_value(list(actual)) == describe_value([source[index] for index in range(len(source))])
    shard = next(tmp_path.glob("pack/*.shard")).read_bytes()
    is_stored = [path.read_bytes() in shard for path in source.paths]
    assert all(is_stored) if load_image in PIXEL_PRESERVING_LOADERS else not is_stored[0]
    assert load_image not in PIXEL_PRESERVING_LOADERS or type(actual[0]["image"]) is type(source[0]["image"])


def test_current_frame_is_preserved(tmp_path):
    create_image(9, 9).save(tmp_path / "a.tif", save_all=True, append_images=[create_image(9, 9, 1)])
    (image := Image.open(tmp_path / "a.tif")).seek(1)
    assert pack_and_open([image], tmp_path / "pack")[0].tobytes() == create_image(9, 9, 1).tobytes()


IMAGE_TRANSFORM = transforms.Compose([transforms.RandomResizedCrop(24), transforms.ToTensor()])


def augment_sample(sample):
    return IMAGE_TRANSFORM(sample["image"]), sample["boxes"]


def test_packed_dataset_uses_fast_paths_and_matches_source_batches(photo_directory, tmp_path):
    source = ImageOpeningDataset(photo_directory, load_in_with_block)
    pack(source, tmp_path / "pack")
    seed_all(0)
    loader = FastDataLoader(
        PackedDataset(tmp_path / "pack", augment_sample), 6, True, num_workers=2, block_shuffle=False
    )
    actual = run_epochs(loader, 1)
    seed_all(0)
    assert_same(
        actual,
        run_epochs(
            DataLoader(
                list(source),
                6,
                True,
                num_workers=2,
                collate_fn=lambda rows: torch.utils.data.default_collate(list(map(augment_sample, rows))),
            ),
            1,
        ),
    )
    assert get_counters(loader)["views_stacked"] == get_counters(loader)["native"]["decode"] == 18
    list(loader := FastDataLoader(PackedDataset(tmp_path / "pack", augment_sample), 6, True))
    assert loader.report().to_dict()["fast_paths"]["Block shuffle"] == "on"


class PidDataset(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid()


def test_workers_are_used_and_output_is_identical(photo_directory, tmp_path):
    assert len(set(pack_and_open(PidDataset(), tmp_path / "pack", workers=2)) - {os.getpid()}) == 2
    for workers in (1, 3):
        pack(ImageOpeningDataset(photo_directory, Image.open, 3), tmp_path / str(workers), workers=workers)
    assert (tmp_path / "1/index").read_bytes() == (tmp_path / "3/index").read_bytes()


def test_a_dataset_with_an_open_file_is_not_forked(tmp_path):
    with open(__file__, "rb") as file:
        (source := PidDataset()).file = file
        assert set(pack_and_open(source, tmp_path / "pack", workers=2)) == {os.getpid()}


def test_records_spanning_several_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr("fastload.packing.external_sort._BUCKET_BYTES", 5000)
    rows = [bytes([number]) * 20 * number for number in range(200)]
    assert list(pack_and_open(iter(rows), tmp_path / "pack")) == rows


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    "get_random_number",
    [random.random, np.random.rand, lambda: torch.rand(1), lambda: np.random.default_rng().random()],
)
def test_random_dataset_warns(tmp_path, get_random_number, workers):
    class RandomNumberDataset(PidDataset):
        def __getitem__(self, index):
            return get_random_number()

    with pytest.warns(UserWarning, match="one fixed augmentation") as caught:
        pack(RandomNumberDataset(), tmp_path / "pack", workers=workers)
    assert len([warning for warning in caught if warning.category is UserWarning]) == 1


def test_iterable_warns_only_if_it_is_random(tmp_path):
    class RangeIterableDataset(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with pytest.warns(UserWarning, match="fixed augmentation"):
        pack((random.random() for _ in range(3)), tmp_path / "random")
    with warnings.catch_warnings(action="error"):
        assert list(pack_and_open(RangeIterableDataset(), tmp_path / "pack")) == list(range(5))


@pytest.mark.parametrize("workers", [1, 2])
def test_unreadable_sample_raises_unless_skip_bad(tmp_path, workers):
    class TruncatedImageDataset(PidDataset):
        def __getitem__(self, index):
            return Image.open(
                io.BytesIO(encode_image(create_image(30, 30))[: 700 if index == 41 else None])
            ), index

    with pytest.raises(ValueError, match=r"Sample 41 cannot be read: .*truncated.*--skip-bad"):
        pack(TruncatedImageDataset(), tmp_path / "pack", workers=workers)
    with pytest.warns(UserWarning, match="sample 41"):
        actual = pack_and_open(TruncatedImageDataset(), tmp_path / "pack", workers=workers, skip_bad=True)
    assert [index for _, index in actual] == [*range(41), *range(42, 100)]


def test_iterable_error_propagates_despite_skip_bad(tmp_path):
    with pytest.raises(ZeroDivisionError, match="packing sample 2"):
        pack((1 // number for number in (2, 1, 0, 3)), tmp_path / "pack", skip_bad=True)


@pytest.mark.parametrize("format", ["pack", "lmdb"])
def test_custom_image_folder_loader_is_used(tmp_path, format):
    def load_16_bit_image(path):
        return Image.fromarray((np.asarray(Image.open(path)) >> 8).astype(np.uint8))

    for name in ("a", "b"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(np.arange(300, 60000, 600, np.uint16).reshape(10, 10)).save(
            tmp_path / f"data/{name}/0.png"
        )
    source = datasets.ImageFolder(tmp_path / "data", transforms.ToTensor(), loader=load_16_bit_image)
    pack(Subset(source, [1, 0]), tmp_path / "pack", format=format)
    actual = {"pack": PackedImageFolder, "lmdb": LMDBImageFolder}[format](
        tmp_path / "pack", transforms.ToTensor()
    )
    assert_same(list(FastDataLoader(actual)), list(DataLoader(Subset(source, [1, 0]))))
    assert (actual.classes, list(actual.samples)) == (["a", "b"], [("b/0.png", 1), ("a/0.png", 0)])
    with pytest.raises(ValueError, match="max_side"):
        pack(source, tmp_path / "small", max_side=5)


def test_custom_image_folder_getitem_is_used(photo_directory, tmp_path):
    class RelabeledImageFolder(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], index

    class ImageFolderWithPaths(datasets.ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.samples[index][0]

    pack(RelabeledImageFolder(photo_directory, IMAGE_TRANSFORM), tmp_path / "pack")
    assert PackedImageFolder(tmp_path / "pack").targets == list(range(18))
    with pytest.warns(UserWarning, match="without its transform"):
        PackedDataset(tmp_path / "pack")
    pack(ImageFolderWithPaths(photo_directory, IMAGE_TRANSFORM), tmp_path / "pack", overwrite=True)
    assert_same(list(PackedDataset(tmp_path / "pack", tuple)), list(ImageFolderWithPaths(photo_directory)))
    assert_same(list(PackedImageFolder(tmp_path / "pack")), list(datasets.ImageFolder(photo_directory)))


def test_unreadable_first_image_does_not_prevent_transform_removal(photo_directory, tmp_path):
    def load_file(path):
        return Image.open(path.replace("0000", "gone"))

    with pytest.warns(UserWarning, match="class0/0000.JPEG"):
        pack(
            datasets.ImageFolder(photo_directory, IMAGE_TRANSFORM, loader=load_file),
            tmp_path / "pack",
            skip_bad=True,
        )
    assert (
        PackedImageFolder(tmp_path / "pack")[0][0].tobytes()
        == datasets.ImageFolder(photo_directory)[1][0].tobytes()
    )


def test_repacking_preserves_names_and_classes(photo_directory, tmp_path):
    pack(photo_directory, tmp_path / "first")
    first = PackedImageFolder(tmp_path / "first")
    pack(first, tmp_path / "again")
    pack(first + first, tmp_path / "twice")
    assert PackedImageFolder(tmp_path / "again").samples == first.samples
    assert PackedImageFolder(tmp_path / "twice").classes == first.classes
    with pytest.raises(ValueError, match="Use PackedDataset"):
        pack([(1, 2, 3)], tmp_path / "triples")
        PackedImageFolder(tmp_path / "triples")


def test_packed_dataset_reads_an_image_pack(photo_directory, tmp_path):
    assert_same(
        list(pack_and_open(photo_directory, tmp_path / "pack")), list(datasets.ImageFolder(photo_directory))
    )


def test_info_verify_and_unpack_commands(tmp_path, capsys):
    pack([{"a": 1}, {"a": 2}], path := str(tmp_path / "pack"))
    assert main(["info", path]) == main(["verify", path]) == 0
    assert "format version: 2\nsamples: 2\n" in capsys.readouterr().out
    assert main(["unpack", path, str(tmp_path / "out")]) == 1 and "PackedDataset" in capsys.readouterr().err


@pytest.mark.parametrize(("source", "error"), [([], ValueError), (7, TypeError), ({"a": 1}, TypeError)])
def test_empty_or_unsupported_source_is_rejected(tmp_path, source, error):
    with pytest.raises(error, match="source"):
        pack(source, tmp_path / "pack")


def test_version_2_still_opens():
    """Never regenerate the golden file: every release must be able to read it."""
    first, second = PackedDataset(Path(__file__).parents[1] / "golden/v2.pack")
    plain = [
        None,
        True,
        2**70,
        1j,
        "é",
        b"a",
        bytearray(b"b"),
        (0.5,),
        collections.OrderedDict(a=torch.Size([2])),
    ]
    assert describe_value(first) == describe_value(
        [*plain, np.arange(2, dtype=">i2"), np.float32(3), torch.ones(1, 2).bfloat16()]
    )
    assert (second["file"].mode, second["file"].getpixel((0, 0))) == ("L", 76)
    assert second["pixels"].convert("RGB").getpixel((0, 0)) == (1, 2, 3) and second["pixels"].info == {"a": 1}
    assert (second["boxes"].tolist(), second["boxes"].canvas_size) == ([[1, 2, 3, 4]], (9, 8))
