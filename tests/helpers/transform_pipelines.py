"""Transform pipelines and a hand-written image dataset, with checks that they were traced."""

from PIL import Image
from torchvision import transforms as T

from benchmarks.recipes import RECIPES
from fastload.image import native
from tests.helpers.oracle import get_counters
from tests.helpers.sample_data import Pair, RandomDataset

IS_ALL_NATIVE = native.IS_COMPILED and "post" not in Image.__version__


def count_operation_runs(counter_values, operation):
    return counter_values["native"].get(operation, 0) + counter_values["pillow"].get(operation, 0)


def assert_all_traced(loader, image_count, tensors_per_image=1):
    counters = get_counters(loader)
    assert not counters["forced"]
    assert (
        counters["images_deferred"],
        count_operation_runs(counters, "decode"),
        counters["views_stacked"],
    ) == (
        image_count,
        image_count,
        image_count * tensors_per_image,
    )
    assert not (IS_ALL_NATIVE and counters["pillow"].keys() - {"decode"})
    assert loader.report().to_dict()["fast_paths"]["Fused transforms"] == "on"


AUGMENTATION_POLICIES = {
    "RandAugment": lambda T: T.RandAugment(4, interpolation=T.InterpolationMode.BILINEAR, fill=[1, 2, 3]),
    "AutoAugment": lambda T: T.AutoAugment(),
    "RandomAffine": lambda T: T.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10),
    "RandomRotation": lambda T: T.RandomRotation(30),
    "RandomCrop": lambda T: T.RandomCrop(48, 4, padding_mode="reflect"),
}


class HandwrittenImageDataset(RandomDataset):
    def __init__(self, root, make_sample):
        self.paths, self.make_sample = sorted(root.glob("*/*")), make_sample
        self.count = len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.make_sample(image.convert("RGB"))


VIEW = RECIPES["torchvision-preset"]()
SAMPLE_STRUCTURES = {
    "bare": (1, VIEW),
    "dict": (2, lambda image: {"id": "x", "weak": VIEW(image), "strong": [VIEW(image), 3]}),
    "namedtuple": (2, lambda image: Pair(VIEW(image), (1.5, VIEW(image)))),
    "one view twice": (2, lambda image: [VIEW(image)] * 2),
    "ten crops": (10, lambda image: list(map(T.ToTensor(), T.TenCrop(20)(image.resize((40, 30)))))),
}
