"""The benchmark pipelines in third-party loaders, which run in their own venv and yield float32 batches.

The transforms and their parameter ranges match, but the random numbers and the pixels do not.
"""

import numpy as np
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import data, workloads

MEAN, STD = 255 * np.array(workloads.MEAN), 255 * np.array(workloads.STD)
SHARD_COUNT = 12


class BatchAdapter:
    """Converts a third-party loader's batches to DataLoader's structure."""

    def __init__(self, loader, unwrap):
        self.loader, self.unwrap_batch = loader, unwrap

    def __iter__(self):
        return map(self.unwrap_batch, iter(self.loader))


def _sample_jitter_factor(fn, spread):
    return fn.random.uniform(range=[1 - spread, 1 + spread])


def apply_dali_crop(fn, types, files):
    crops = fn.decoders.image_random_crop(files, output_type=types.RGB, random_area=[0.08, 1.0])
    return [fn.resize(crops, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)]


def apply_dali_jitter(fn, types, files):
    factors = {name: _sample_jitter_factor(fn, 0.4) for name in ("brightness", "contrast", "saturation")}
    return [fn.color_twist(view, **factors) for view in apply_dali_crop(fn, types, files)]


def apply_dali_two_views(fn, types, files):
    image, views = fn.decoders.image(files, output_type=types.RGB), []
    for _ in range(2):
        view = fn.random_resized_crop(
            image, size=[224, 224], random_area=[0.2, 1.0], interp_type=types.INTERP_CUBIC, antialias=True
        )
        if fn.random.coin_flip(probability=0.8):
            view = fn.color_twist(
                view,
                brightness=_sample_jitter_factor(fn, 0.4),
                contrast=_sample_jitter_factor(fn, 0.4),
                saturation=_sample_jitter_factor(fn, 0.2),
                hue=fn.random.uniform(range=[-36, 36]),
            )
        if fn.random.coin_flip(probability=0.2):
            view = fn.saturation(view, saturation=0)
        if fn.random.coin_flip():
            view = fn.gaussian_blur(view, sigma=fn.random.uniform(range=[0.1, 2]))
        views = [*views, view]
    return views


def create_dali_loader(create_views, root, batch_size, num_workers, **_):
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    def flip_and_normalize(view):
        return fn.crop_mirror_normalize(
            view, mean=MEAN.tolist(), std=STD.tolist(), mirror=fn.random.coin_flip()
        )

    @pipeline_def(batch_size=batch_size, num_threads=num_workers, device_id=None, enable_conditionals=True)
    def pipeline():
        files, labels = fn.readers.file(file_root=root, shuffle_after_epoch=True, name="reader")
        return *map(flip_and_normalize, create_views(fn, types, files)), labels

    dali_pipeline = pipeline()
    dali_pipeline.build()
    loader = DALIGenericIterator(
        dali_pipeline,
        [str(index) for index in range(len(dali_pipeline.output_ndim()))],
        reader_name="reader",
        auto_reset=True,
        last_batch_policy=LastBatchPolicy.PARTIAL,
    )
    return BatchAdapter(loader, lambda batch: list(batch[0].values()))


def prepare_ffcv_file(directory, mode="jpg"):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    def write_data(path):
        fields = {"image": RGBImageField(mode, max_resolution=512, jpeg_quality=90), "label": IntField()}
        DatasetWriter(str(path), fields, num_workers=2).from_indexed_dataset(ImageFolder(directory))

    return data.build_once(f"{directory.name}-{mode}.ffcv", write_data)


def create_ffcv_loader(root, batch_size, num_workers, has_color_jitter=False, **_):
    """FFCV has no hue, grayscale or blur transform, so it cannot run the two-views case."""
    from ffcv import transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    jitter = transforms.RandomBrightness, transforms.RandomContrast, transforms.RandomSaturation
    images = [
        RandomResizedCropRGBImageDecoder((224, 224)),
        transforms.RandomHorizontalFlip(),
        *(step(0.4, p=1) for step in jitter if has_color_jitter),
        transforms.NormalizeImage(MEAN, STD, np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    pipelines = {"image": images, "label": [IntDecoder(), transforms.ToTensor()]}
    return Loader(
        root, batch_size, num_workers, order=OrderOption.RANDOM, drop_last=False, pipelines=pipelines
    )


def create_monai_cached_loader(root, transform, **arguments):
    """MONAI caches the input of the first random transform, which here is the decoded image."""
    from monai import transforms
    from monai.data import CacheDataset

    class RandomTransformAdapter(transforms.RandomizableTrait, transforms.Transform):
        def __call__(self, sample):
            return transform(sample[0]), sample[1]

    images = ImageFolder(root)
    steps = transforms.Compose(
        [transforms.Lambda(images.__getitem__), RandomTransformAdapter()], map_items=False
    )
    dataset = CacheDataset(range(len(images)), steps, progress=False, copy_cache=False)
    return DataLoader(dataset, **arguments, persistent_workers=True)


def prepare_tar_shards(directory):
    import webdataset

    def write_data(root):
        root.mkdir()
        samples = ImageFolder(directory).samples
        for shard in range(SHARD_COUNT):
            with webdataset.TarWriter(str(root / f"{shard:02}.tar")) as writer:
                for number, (path, label) in enumerate(samples[shard::SHARD_COUNT]):
                    with open(path, "rb") as file:
                        writer.write({"__key__": f"{number:07}", "jpg": file.read(), "cls": label})

    return data.build_once(f"{directory.name}-tars", write_data)


def create_webdataset_loader(root, **arguments):
    return create_tar_shard_loader([f"{root}/{shard:02}.tar" for shard in range(SHARD_COUNT)], **arguments)


def create_tar_shard_loader(urls, batch_size, num_workers, **_):
    import webdataset

    shards = webdataset.WebDataset(urls, shardshuffle=SHARD_COUNT)
    samples = (
        shards.shuffle(500)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(workloads.create_training_transform(), int)
    )
    return DataLoader(samples, batch_size, num_workers=num_workers, persistent_workers=True)
