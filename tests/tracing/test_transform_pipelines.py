"""Real pipelines and datasets return torch's batches, and the counters show that nothing was materialized."""

import io
import random

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import fastload
from benchmarks.recipes import RECIPES
from fastload.image import native
from tests.helpers.oracle import (
    assert_same,
    assert_same_batches,
    get_counters,
    get_materializing_calls,
    get_rng_states,
    seed_all,
)
from tests.helpers.sample_data import create_image, encode_image, write_image_folder
from tests.helpers.transform_pipelines import (
    AUGMENTATION_POLICIES,
    SAMPLE_STRUCTURES,
    VIEW,
    HandwrittenImageDataset,
    assert_all_traced,
    count_operation_runs,
)

TENSORS_PER_SAMPLE = {"two-views": 2, "multi-crop": 10}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("name", RECIPES)
def test_pipeline_is_fully_traced(photo_directory, name, num_workers):
    loader = assert_same_batches(
        ImageFolder(photo_directory, RECIPES[name]()), 5, True, num_workers=num_workers, epoch_count=2
    )
    assert_all_traced(loader, 36, TENSORS_PER_SAMPLE.get(name, 1))


@pytest.mark.parametrize("version", [T, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", AUGMENTATION_POLICIES)
def test_augmentation_policy_is_fully_traced(photo_directory, name, version):
    transforms = [
        version.Resize((48, 48)),
        AUGMENTATION_POLICIES[name](version),
        version.ToTensor(),
        lambda x: x * 2 - 1,
    ]
    assert_all_traced(
        assert_same_batches(ImageFolder(photo_directory, version.Compose(transforms)), 6, epoch_count=2), 36
    )


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("name", SAMPLE_STRUCTURES)
def test_tensors_are_written_directly_into_any_structure(photo_directory, name, num_workers):
    tensor_count, make_sample = SAMPLE_STRUCTURES[name]
    loader = assert_same_batches(
        HandwrittenImageDataset(photo_directory, make_sample), 4, num_workers=num_workers
    )
    assert_all_traced(loader, 18, tensor_count)
    assert (
        name not in ("one view twice", "ten crops")
        or count_operation_runs(get_counters(loader), "resize") == 18
    )


def test_mask_and_boxes_do_not_materialize_the_image(photo_directory):
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    transforms = [
        v2.RandomResizedCrop(32),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(dtypes, scale=True),
    ]
    transform = v2.Compose([*transforms, v2.Normalize([0.5] * 3, [0.2] * 3)])

    def make_sample(image):
        mask = Image.open(io.BytesIO(encode_image(Image.linear_gradient("L").resize(image.size), "PNG")))
        boxes = tv_tensors.BoundingBoxes([[1, 2, 30, 40]], format="XYXY", canvas_size=image.size[::-1])
        return transform(image, {"mask": tv_tensors.Mask(mask), "boxes": boxes})

    assert_all_traced(assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 4), 18)


def test_crop_after_grayscale_has_the_same_rounding(large_photo_directory):
    """Pillow-SIMD's rounding depends on a pixel's position in its row."""
    transform = T.Compose([T.Resize((400, 40)), T.Grayscale(), T.RandomCrop((400, 3)), T.ToTensor()])
    assert_same_batches(ImageFolder(large_photo_directory, transform), 23)


def test_packs_decode_only_what_the_crops_need(large_photo_directory, tmp_path):
    # Without the extension, only re-encoding makes tiles.
    fastload.pack(large_photo_directory, tmp_path / "pack", quality=None if native.IS_COMPILED else 92)
    transform = T.Compose([T.RandomResizedCrop(32, (0.05, 0.1)), T.ColorJitter(0.4), T.ToTensor()])
    directory_counters, pack_counters = (
        get_counters(assert_same_batches(dataset, 4))
        for dataset in (
            ImageFolder(large_photo_directory, transform),
            fastload.PackedImageFolder(tmp_path / "pack", transform),
        )
    )
    assert pack_counters["views_stacked"] == directory_counters["views_stacked"] == 23
    assert (
        count_operation_runs(pack_counters, "decode") in pack_counters["pillow"].values()
        or pack_counters["pixels_decoded"] < 0.6 * directory_counters["pixels_decoded"]
    )


def test_timm_loader_is_traced_after_install(photo_directory):
    from timm.data import create_dataset, create_loader

    def run_epoch():
        seed_all(0)
        settings = {"is_training": True, "num_workers": 2, "device": torch.device("cpu"), "re_prob": 0.5}
        loader = create_loader(create_dataset("", str(photo_directory)), (3, 40, 40), 6, **settings)
        return loader, (list(loader), get_rng_states())

    fastload.install()
    try:
        loader, actual = run_epoch()
    finally:
        fastload.uninstall()
    assert_same(actual, run_epoch()[1])
    assert not get_materializing_calls(loader) and count_operation_runs(get_counters(loader), "resize") == 18


@pytest.mark.parametrize("num_workers", [0, 1])
def test_hugging_face_dataset_is_fully_traced(photo_directory, num_workers):
    datasets = pytest.importorskip("datasets")
    columns = {"image": [str(path) for path in sorted(photo_directory.glob("*/*"))], "label": list(range(18))}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.set_transform(
        lambda rows: {"pixels": [VIEW(x.convert("RGB")) for x in rows["image"]], "label": rows["label"]}
    )
    assert_all_traced(assert_same_batches(dataset, 4, True, num_workers=num_workers), 18)


@pytest.mark.parametrize("buffer_size", [0, 5])
def test_iterable_dataset_with_shuffle_buffer_is_traced(photo_directory, buffer_size):
    class ShuffleBufferDataset(IterableDataset):
        def __iter__(self):
            buffer = []
            for sample in map(HandwrittenImageDataset(photo_directory, VIEW).__getitem__, range(18)):
                buffer.append(sample)
                if len(buffer) > buffer_size:
                    yield buffer.pop(random.randrange(len(buffer)))

    counters = get_counters(assert_same_batches(ShuffleBufferDataset(), 4))
    assert count_operation_runs(counters, "decode") <= 18 and counters["views_stacked"] > 0


def test_other_formats_are_traced_from_their_first_expensive_call(tmp_path):
    directory = write_image_folder(tmp_path, [encode_image(create_image(50, 60, n), "PNG") for n in range(6)])
    loader = assert_same_batches(ImageFolder(directory, RECIPES["timm-default"]()), 3)
    assert (
        get_materializing_calls(loader) == {"ImageFile.load"} and get_counters(loader)["views_stacked"] == 6
    )


def test_worker_traces_conversion_of_a_uint8_tensor(photo_directory):
    transforms = [
        v2.ToImage(),
        v2.RandomResizedCrop(80),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5], [0.2]),
    ]
    loader = assert_same_batches(ImageFolder(photo_directory, v2.Compose(transforms)), 6, num_workers=1)
    assert get_counters(loader)["views_stacked"] == 18


def test_mixup_collate_computes_the_stack_once(photo_directory):
    def collate(samples):
        return v2.MixUp(num_classes=3)(*default_collate(samples))

    loader = assert_same_batches(ImageFolder(photo_directory, VIEW), 6, collate_fn=collate)
    assert (
        get_materializing_calls(loader) == {"aten.roll"}
        and count_operation_runs(get_counters(loader), "to_tensor") == 18
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_collate_gets_real_tensors(photo_directory):
    class TorchScriptCollator:
        def __init__(self):
            self.module = torch.jit.script(torch.nn.ReLU())

        def __call__(self, samples):
            tensor_states = [(vars(image), torch._C._dispatch_key_set(image)) for image, _ in samples]
            return self.module(default_collate(samples)[0]), tensor_states

    loader = assert_same_batches(ImageFolder(photo_directory, VIEW), 6, collate_fn=TorchScriptCollator())
    assert get_materializing_calls(loader) == {"collate_fn"} and get_counters(loader)["images_deferred"] == 18


def test_field_can_mix_lazy_and_real_tensors(photo_directory):
    def make_sample(image):
        return VIEW(image).exp() if random.random() < 0.5 else VIEW(image)

    assert (
        0
        < get_counters(assert_same_batches(HandwrittenImageDataset(photo_directory, make_sample), 9))[
            "views_stacked"
        ]
        < 18
    )


def test_field_with_two_dtypes_is_promoted_as_in_torch(photo_directory):
    dataset = HandwrittenImageDataset(
        photo_directory, lambda image: VIEW(image).to(random.choice([torch.float32, torch.float64]))
    )
    assert_same_batches(dataset, 9)
    assert next(iter(DataLoader(dataset, 18))).dtype is torch.float64
