"""The benchmark cases. Each has a dataset, loader arguments, a storage type and the loaders to compare."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from benchmarks import data, structured, unfused, workloads

DEFAULT_LOADERS = ("torch", "fastload")
# More workers are the usual way to hide latency.
MANY_WORKER_LOADERS = (*DEFAULT_LOADERS, "torch, 16 workers", "fastload, 16 workers")
PACKED_LOADERS = ("fastload pack", "fastload lmdb")


@dataclass(frozen=True)
class BenchmarkCase:
    create_dataset: Callable  # takes the data's path
    batch_size: int | None
    prepare_data: Callable | None = None  # takes the --photos argument and returns the data's path
    loader_names: tuple = DEFAULT_LOADERS
    storage: str = "warm"  # or one that slowdisk simulates: "hdd", "nfs", "fuse" or "direct"
    memory_fraction: float | None = None  # the cgroup memory limit, as a fraction of the data's size
    num_workers: int | None = None  # overrides --workers
    loader_arguments: tuple = ()
    step_rate: int | None = None  # samples/s of the simulated training step
    first_batch_only: bool = False
    create_transform: Callable = workloads.create_training_transform  # for the loaders that read a pack
    torch_runs_full_epoch: bool = False  # otherwise torch is timed on only the start of a cold epoch


def create_photo_builder(count=3000):
    return lambda source: data.prepare_photos(count, source)


def create_face_builder(count=20_000):
    return lambda _: data.prepare_faces(count)


def create_image_folder_factory(transform):
    return lambda root: ImageFolder(root, transform())


def create_handwritten_factory(transform):
    return lambda root: workloads.HandwrittenImageDataset(root, transform())


def create_recipe_factory(name):
    def create_dataset(root):
        # timm is slow to import, and is not installed in the third-party loaders' venv.
        from benchmarks.recipes import RECIPES

        return ImageFolder(root, RECIPES[name]())

    return create_dataset


def create_structured_case(
    dataset_class, batch_size, loader_names=("torch", "fastload, PackedDataset"), storage="warm"
):
    return BenchmarkCase(
        lambda root: dataset_class(root, dataset_class.transform_sample),
        batch_size,
        structured.create_data_builder(dataset_class),
        loader_names,
        storage,
        create_transform=lambda: dataset_class.transform_sample,
    )


def create_face_subset(root):
    dataset = FACE_DATASET_FACTORY(root)
    return Subset(dataset, list(range(len(dataset))))


PHOTO_DATASET_FACTORY, FACE_DATASET_FACTORY = (
    create_image_folder_factory(workloads.create_training_transform),
    create_image_folder_factory(workloads.create_face_transform),
)
THIRD_PARTY_LOADERS = (
    "torch, Pillow-SIMD",
    "torch, v2 on tensors",
    "torch, one more worker",
    "DALI",
    "FFCV",
    "WebDataset",
)
ABLATION_LOADERS = tuple(f"fastload, {name}" for name in ("no C kernel", "Pillow decodes", "no read-ahead"))

SINGLE_CROP_RECIPES = (
    "torchvision-preset",
    "resnet50-evaluation",
    "timm-default",
    "torchvision-v2-preset",
    "timm-deit",
    "plain-function",
)
RECIPE_PHOTO_COUNTS = {**dict.fromkeys(SINGLE_CROP_RECIPES, 1500), "two-views": 480, "multi-crop": 480}
RECIPE_THIRD_PARTY_LOADERS = {
    "timm-default": ("DALI, colour jitter", "FFCV, colour jitter"),
    "two-views": ("DALI, two views",),
}

CASES = {
    "photos": BenchmarkCase(
        PHOTO_DATASET_FACTORY,
        64,
        create_photo_builder(),
        (*DEFAULT_LOADERS, *PACKED_LOADERS, "fastload pack 512", *THIRD_PARTY_LOADERS),
        step_rate=1000,
    ),
    "photos-later-epochs": BenchmarkCase(
        PHOTO_DATASET_FACTORY,
        64,
        create_photo_builder(),
        ("torch", "fastload, cached", "FFCV, raw", "MONAI's CacheDataset"),
    ),
    "photos-features": BenchmarkCase(
        PHOTO_DATASET_FACTORY, 64, create_photo_builder(), (*DEFAULT_LOADERS, *ABLATION_LOADERS)
    ),
    "photos-validation": BenchmarkCase(
        create_image_folder_factory(workloads.create_validation_transform), 64, create_photo_builder()
    ),
    "photos-randaugment": BenchmarkCase(
        create_image_folder_factory(workloads.create_randaugment_transform), 64, create_photo_builder(900)
    ),
    "photos-no-workers": BenchmarkCase(PHOTO_DATASET_FACTORY, 64, create_photo_builder(900), num_workers=0),
    "photos-own-dataset": BenchmarkCase(
        create_handwritten_factory(workloads.create_training_transform),
        64,
        create_photo_builder(),
        step_rate=1000,
    ),
    **{
        name: BenchmarkCase(
            create_recipe_factory(name),
            32,
            create_photo_builder(count),
            (*DEFAULT_LOADERS, *RECIPE_THIRD_PARTY_LOADERS.get(name, ())),
        )
        for name, count in RECIPE_PHOTO_COUNTS.items()
    },
    "timm-create-loader": BenchmarkCase(
        workloads.create_timm_dataset, 32, create_photo_builder(1500), ("torch, by timm", "fastload, by timm")
    ),
    "two-images-a-sample": BenchmarkCase(
        workloads.create_two_image_dataset, 64, create_photo_builder(900), step_rate=500
    ),
    "faces": BenchmarkCase(
        create_face_subset,
        128,
        create_face_builder(),
        (*DEFAULT_LOADERS, "fastload, no read-ahead"),
        step_rate=10_000,
    ),
    "faces-short-epochs": BenchmarkCase(create_face_subset, 128, create_face_builder(2000), step_rate=10_000),
    "opencv-albumentations": BenchmarkCase(unfused.AlbumentationsDataset, 64, create_photo_builder()),
    "decode-image-tensors": BenchmarkCase(unfused.create_tensor_image_folder, 64, create_photo_builder()),
    "text-with-a-tokenizer": BenchmarkCase(lambda _: unfused.TokenizedTextDataset(20_000), 64),
    "stream-of-rows": BenchmarkCase(
        lambda _: unfused.CsvIterableDataset(200_000), 256, loader_arguments=(("shuffle", None),)
    ),
    "cifar": BenchmarkCase(lambda _: workloads.create_cifar_dataset(20_000), 128),
    "cifar-own-dataset": BenchmarkCase(lambda _: workloads.HandwrittenCifarDataset(20_000), 128),
    "ready-tensors": BenchmarkCase(lambda _: workloads.PreloadedTensorDataset(6400), 64),
    "hdf5": BenchmarkCase(workloads.Hdf5RowDataset, 32, lambda _: data.prepare_hdf5()),
    "numpy-rows": BenchmarkCase(lambda _: workloads.NumpyRowDataset(100_000), 256, step_rate=250_000),
    "million-numpy-rows": BenchmarkCase(
        lambda _: workloads.NumpyRowDataset(1_000_000), 256, step_rate=250_000
    ),
    "numpy-rows-no-workers": BenchmarkCase(lambda _: workloads.NumpyRowDataset(100_000), 256, num_workers=0),
    "tensor-rows": BenchmarkCase(lambda _: workloads.create_tensor_dataset(200_000), 256, num_workers=0),
    "python-objects": BenchmarkCase(
        lambda _: workloads.SentenceDataset(200_000), 64, loader_arguments=(("collate_fn", list),)
    ),
    "single-numbers": BenchmarkCase(lambda _: range(10_000), None),
    "single-numbers-no-workers": BenchmarkCase(lambda _: range(100_000), None, num_workers=0),
    "spawn-later-epochs": BenchmarkCase(
        PHOTO_DATASET_FACTORY,
        12,
        create_photo_builder(48),
        loader_arguments=(("multiprocessing_context", "spawn"),),
    ),
    "first-batch-million-photos": BenchmarkCase(
        workloads.create_million_photo_dataset, 64, create_photo_builder(), first_batch_only=True
    ),
    "first-batch-million-rows": BenchmarkCase(
        lambda _: workloads.NumpyRowDataset(1_000_000), 256, first_batch_only=True
    ),
    "hdd-faces": BenchmarkCase(
        create_face_subset,
        32,
        create_face_builder(),
        (*DEFAULT_LOADERS, "fastload, 10% read-ahead", "fastload, blocks, 10% read-ahead"),
        "hdd",
    ),
    "hdd-photos": BenchmarkCase(
        PHOTO_DATASET_FACTORY,
        32,
        create_photo_builder(),
        (*DEFAULT_LOADERS, *(f"{name}, 10% read-ahead" for name in PACKED_LOADERS)),
        "hdd",
    ),
    "hdd-hdf5": BenchmarkCase(
        workloads.Hdf5RowDataset,
        32,
        lambda _: data.prepare_hdf5(),
        ("torch", "fastload, blocks"),
        "hdd",
        torch_runs_full_epoch=True,
    ),
    "nfs-faces": BenchmarkCase(create_face_subset, 32, create_face_builder(), MANY_WORKER_LOADERS, "nfs"),
    "nfs-faces-own-dataset": BenchmarkCase(
        create_handwritten_factory(workloads.create_face_transform),
        32,
        create_face_builder(),
        MANY_WORKER_LOADERS,
        "nfs",
    ),
    **{
        f"{mount}-{name}": BenchmarkCase(
            create_image_folder_factory(create_transform),
            32,
            prepare_data,
            (*DEFAULT_LOADERS, "fastload pack"),
            mount,
            create_transform=create_transform,
        )
        for mount in ("fuse", "direct")
        for name, create_transform, prepare_data in (
            ("faces", workloads.create_face_transform, create_face_builder()),
            ("photos", workloads.create_training_transform, create_photo_builder()),
        )
    },
    "captions": create_structured_case(
        structured.Captions, 64, ("WebDataset, captions", "torch", "fastload, PackedDataset")
    ),
    "arrays": create_structured_case(structured.Arrays, 256),
    "hdd-arrays": create_structured_case(structured.Arrays, 256, storage="hdd"),
    "hdd-detection": create_structured_case(structured.Detection, 32, storage="hdd"),
    "hdd-photos-over-memory": BenchmarkCase(
        PHOTO_DATASET_FACTORY,
        32,
        create_photo_builder(21_000),
        DEFAULT_LOADERS,
        "hdd",
        memory_fraction=1 / 1.5,
    ),
}
