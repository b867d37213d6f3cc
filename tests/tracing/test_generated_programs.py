"""Random programs of image and tensor calls return the same results with and without tracing.

A program appends to a list of images and a list of tensors, so later calls see aliases, in-place edits and
earlier results.
"""

import copy
import functools
import io
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

from fastload import FastDataLoader
from fastload.tracing import trace
from tests.helpers.oracle import assert_same, get_counters, get_rng_states, limit_examples, seed_all
from tests.helpers.sample_data import create_edge_case_files, create_image, encode_image

pytestmark = pytest.mark.cached


def corrupt_bytes(data, offset):
    return data[:offset] + bytes(byte ^ 0x55 for byte in data[offset : offset + 3]) + data[offset + 3 :]


VALID_FILES = [encode_image(create_image(41, 53, n), subsampling=n) for n in range(3)]
EDGE_CASE_NAMES = (
    "grey",
    "progressive",
    "png",
    "png with alpha",
    "palette",
    "rotated",
    "restart markers",
    "rgb coded",
)
FILES = [
    *VALID_FILES * 4,
    *map(create_edge_case_files().get, EDGE_CASE_NAMES),
    VALID_FILES[0][:-200],
    corrupt_bytes(VALID_FILES[1], 900),
    corrupt_bytes(VALID_FILES[2], 180),
]


def run_in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(get_result_or_error(function)))
    thread.start()
    thread.join()
    return results[0]


def get_result_or_error(function):
    try:
        return function()
    except Exception as error:
        return type(error).__name__


def random_box(rng, image):
    left, top = rng.randint(-4, image.width), rng.randint(-4, image.height)
    return left // 2, top / 2, left + rng.randint(0, 30), top + rng.randint(0, 30)


def random_size(rng):
    return rng.randint(1, 48), rng.randint(1, 48)


def random_fill(rng):
    return rng.choice([None, 0, 77, "teal", (1, 2, 3), (300, 2, 3), (9,), 1.5])


def random_matrix(rng):
    return [rng.choice([0, 1, 1, 0.3, rng.uniform(-2, 2)]) for _ in range(6)]


def enhance_after_edit(rng, image, other):
    enhancer = rng.choice(ENHANCERS)(image)
    image.paste("red", (0, 0, 5, 5))
    return enhancer.enhance(0.4)


def read_pixel_after_replacement(rng, image, other):
    access = image.load()
    rng.choice([image.close, lambda: image.thumbnail((3, 3))])()
    return access[0, 0]


def put_pixel(rng, image, other):
    image.load()[0, 0] = image.load()[image.width - 1, 0]


ENHANCERS = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness]
FUNCTIONALS = [F1, F2]
TRACED_IMAGE_CALLS = {
    "convert": lambda rng, a, b: a.convert(rng.choice(["RGB", "RGB", "L", None])),
    "copy": lambda rng, a, b: rng.choice([copy.copy, Image.Image.copy, Image.Image.crop])(a),
    "crop": lambda rng, a, b: a.crop(random_box(rng, a)),
    "transpose": lambda rng, a, b: a.transpose(rng.randrange(8)),
    "resize": lambda rng, a, b: a.resize(random_size(rng), rng.choice([None, 0, 1, 2, 3, 4, 5, 99])),
    "resize part": lambda rng, a, b: a.resize(
        random_size(rng), box=rng.choice([random_box(rng, a), (0, 0.5, *a.size)])
    ),
    "rotate": lambda rng, a, b: a.rotate(
        rng.choice([0, 90, 33.3]), rng.randrange(4), rng.random() < 0.5, fillcolor=random_fill(rng)
    ),
    "affine": lambda rng, a, b: a.transform(
        random_size(rng), Image.AFFINE, random_matrix(rng), rng.randrange(4), fillcolor=random_fill(rng)
    ),
    "expand": lambda rng, a, b: ImageOps.expand(
        a, rng.choice([2, (1, 3), (0, 1, 2, 3), -1, [1, 2]]), random_fill(rng)
    ),
    "pad": lambda rng, a, b: rng.choice(FUNCTIONALS).pad(
        a,
        rng.choice([3, [1, 60], [1, 2, 3, 4], [-1]]),
        padding_mode=rng.choice(["constant", "edge", "reflect", "symmetric"]),
    ),
    "point": lambda rng, a, b: a.point(lambda level: level * random.uniform(0, 2) - 20),
    "tables": lambda rng, a, b: rng.choice(
        [ImageOps.invert, ImageOps.solarize, lambda x: ImageOps.posterize(x, 3)]
    )(a),
    "gamma": lambda rng, a, b: F1.adjust_gamma(a, rng.uniform(0, 2), rng.uniform(0.5, 2)),
    "histogram": lambda rng, a, b: rng.choice([ImageOps.autocontrast, ImageOps.equalize, F2.equalize])(a),
    "enhance": lambda rng, a, b: rng.choice(ENHANCERS)(a).enhance(rng.choice([0, 1, rng.uniform(-1, 3)])),
    "hue": lambda rng, a, b: rng.choice(FUNCTIONALS).adjust_hue(a, rng.uniform(-0.55, 0.55)),
    "gray": lambda rng, a, b: rng.choice(FUNCTIONALS).rgb_to_grayscale(a, rng.choice([1, 3, 2])),
    "blur": lambda rng, a, b: a.filter(
        ImageFilter.GaussianBlur(rng.choice([0, rng.uniform(0, 3), (1, 0.4)]))
    ),
    "torchvision's blur": lambda rng, a, b: rng.choice(FUNCTIONALS).gaussian_blur(
        a, rng.choice([3, [5, 9], 4])
    ),
    "orient": lambda rng, a, b: ImageOps.exif_transpose(a, in_place=rng.random() < 0.5),
    "array": lambda rng, a, b: rng.choice([np.array, np.asarray, lambda x: np.concatenate([x, x], 1)])(a),
    "to tensor": lambda rng, a, b: rng.choice([F1.to_tensor, F1.pil_to_tensor, F2.to_image, tv_tensors.Mask])(
        a
    ),
}
UNTRACED_IMAGE_CALLS = {
    "modes": lambda rng, a, b: a.convert(rng.choice(["RGBA", "HSV", "1", "F"])),
    "bytes": lambda rng, a, b: a.tobytes("raw", rng.choice([a.mode, "BGR"])),
    "inspect": lambda rng, a, b: (a.getpixel((0, 0)), ImageStat.Stat(a).sum, a.getbbox(), a == b, a is b),
    "store": lambda rng, a, b: a.copy().im.size,
    "filter": lambda rng, a, b: a.filter(
        rng.choice([ImageFilter.SMOOTH, ImageFilter.DETAIL, ImageFilter.BoxBlur(1)])
    ),
    "cutoff": lambda rng, a, b: ImageOps.autocontrast(a, cutoff=5),
    "pair": lambda rng, a, b: rng.choice([ImageChops.add, lambda x, y: Image.blend(x, y, 0.3)])(a, b),
    "paste": lambda rng, a, b: a.paste(rng.choice([b, "blue"]), (2, 1, 2 + b.width, 1 + b.height)),
    "draw": lambda rng, a, b: ImageDraw.Draw(a).rectangle((1, 2, 9, 7), "white"),
    "put pixel": put_pixel,
    "palette": lambda rng, a, b: a.putpalette(list(range(255, -1, -1)) * 3, rng.choice(["RGB", "RGB;L"])),
    "late access": read_pixel_after_replacement,
    "late enhancer": enhance_after_edit,
    "thumbnail": lambda rng, a, b: a.thumbnail(random_size(rng)),
    "draft": lambda rng, a, b: a.draft("L", (9, 9)),
    "load": lambda rng, a, b: a.load() is None,
    "close": lambda rng, a, b: rng.choice([a.close, a.__exit__])(),
    "info": lambda rng, a, b: a.info.update({rng.choice(["comment", "transparency"]): 7}),
    "pickle": lambda rng, a, b: rng.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(a),
    "save": lambda rng, a, b: encode_image(a, "BMP"),
    "thread": lambda rng, a, b: run_in_thread(lambda: a.resize((9, 8))),
}


def assign_slice(rng, tensor, other):
    index = rng.choice(
        [np.s_[:, 1:4, 2:9], np.s_[..., -3:], np.s_[:1], np.s_[0], np.s_[..., ::2], np.s_[:, 9:2], np.s_[...]]
    )
    value = rng.choice([7, 0.5, torch.rand(len(tensor), 1, 1), torch.rand(2, 2), other])
    tensor[index] = value
    if value is not other and isinstance(value, torch.Tensor):
        value.zero_()


def view_batch_axes(rng, tensor, other):
    if tensor.ndim == 3:
        return rng.choice([lambda: tensor[None], lambda: tensor.reshape(-1, *tensor.shape)])()
    views = [lambda: tensor[-1], lambda: tensor[::2], lambda: tensor[None], lambda: tensor.squeeze(0)]
    views += [lambda: tensor.unbind()[0], lambda: tensor.split(1)[-1], lambda: tensor.flatten(0, -4)]
    return rng.choice(views)()


def copy_into_canvas(rng, tensor, other):
    *batch_shape, height, width = tensor.shape
    canvas = tensor.new_full(
        (2, *batch_shape, height + 2, width + 3), 9, dtype=rng.choice([None, torch.float16])
    )
    if rng.random() < 0.5:
        canvas[1, ..., 1 : height + 1, :width] = tensor
    else:
        rng.choice([canvas[0], canvas[:1], canvas])[..., :height, 3:].copy_(tensor)
    return canvas


def set_data(rng, tensor, other):
    tensor.data = other


def random_operand(rng, tensor, other):
    shapes = (len(tensor), 1, 1), (1, 3, 1, 1), (3, 1, 1, 1), tensor.shape[-1]
    return rng.choice([2, 0.3, torch.rand(()), *(torch.rand(shape) for shape in shapes), other])


TRACED_TENSOR_CALLS = {
    "dtype": lambda rng, a, b: a.to(
        rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.int64])
    ),
    "scale": lambda rng, a, b: rng.choice([F1.convert_image_dtype, lambda x: F2.to_dtype(x, scale=True)])(a),
    "normalize": lambda rng, a, b: rng.choice(FUNCTIONALS).normalize(
        a, [0.4], [0.2] * len(a), rng.random() < 0.5
    ),
    "arithmetic": lambda rng, a, b: getattr(a, rng.choice(["add", "sub", "mul", "div", "__rsub__"]))(
        random_operand(rng, a, b)
    ),
    "in place": lambda rng, a, b: getattr(a, rng.choice(["add_", "sub_", "mul_", "div_"]))(
        random_operand(rng, a, b)
    ),
    "reversed": lambda rng, a, b: random_operand(rng, a, b) - a,
    "clamp": lambda rng, a, b: rng.choice([a.clamp, a.clamp_])(0, rng.choice([None, 1, 0.5])),
    "layout": lambda rng, a, b: rng.choice([a.clone, a.contiguous])(),
    "flip": lambda rng, a, b: a.flip(rng.choice([-1, -2, 1, 0, (1, 2), (-1, -1)])),
    "erase": lambda rng, a, b: rng.choice(FUNCTIONALS).erase(
        a, 1, 0, 3, 5, torch.rand(1, 1, 1), rng.random() < 0.5
    ),
    "assign": assign_slice,
    "retype": lambda rng, a, b: a.as_subclass(rng.choice([torch.Tensor, tv_tensors.Image, tv_tensors.Mask])),
    "crop": lambda rng, a, b: a[
        ..., rng.randint(0, 3) : rng.choice([None, -2]), rng.randint(0, 3) : rng.choice([None, 9])
    ],
    "outer axes": view_batch_axes,
    "pad": lambda rng, a, b: torch.nn.functional.pad(
        a,
        rng.choice([(1, 2), (0, 3, 2, 0), (2, 2, 2, 2), (0, 0, 1, 1, 0, 0), (-1, 2, 0, 0), (0, 99, 0, 0)]),
        *rng.choice([(), ("constant", 0.5), ("constant", 300), ("reflect",), ("replicate",)]),
    ),
    "pad image": lambda rng, a, b: rng.choice(FUNCTIONALS).pad(
        a, [1, 2], rng.choice([0, 7]), rng.choice(["constant", "edge"])
    ),
    "resize": lambda rng, a, b: rng.choice([F1, F2, F2, F2]).resize(
        a, random_size(rng), rng.choice(list(F1.InterpolationMode)[:4]), antialias=rng.random() < 0.8
    ),
    "resized crop": lambda rng, a, b: F2.resized_crop(
        a, rng.randint(-1, 9), 2, 20, 17, rng.choice([(9, 14), (80, 90)])
    ),
    "join": lambda rng, a, b: rng.choice([torch.cat, torch.stack, torch.stack])(
        rng.choice([[a], [a, b], [a, a * 2, a], [a, a, torch.ones_like(a)]]), rng.choice([0, 0, 0, 1, -1])
    ),
    "blur": lambda rng, a, b: rng.choice(FUNCTIONALS).gaussian_blur(
        a, rng.choice([3, [5, 1], [7, 9]]), rng.uniform(0.1, 2)
    ),
    "copy out": copy_into_canvas,
    "memory format": lambda rng, a, b: a.to(
        memory_format=rng.choice([torch.contiguous_format, torch.channels_last])
    ),
}
UNTRACED_TENSOR_CALLS = {
    "view": lambda rng, a, b: rng.choice(
        [lambda: a[..., 1:], lambda: a.mT, a.detach, lambda: a.data, lambda: a.expand(2, *a.shape)]
    )(),
    "reshape in place": lambda rng, a, b: a.transpose_(-1, -2),
    "inspect": lambda rng, a, b: (
        a.max().item(),
        a.tolist(),
        repr(a),
        a is b,
        a.is_shared(),
        a.data_ptr() == b.data_ptr(),
    ),
    "numpy": lambda rng, a, b: rng.choice([np.asarray, torch.Tensor.numpy, np.from_dlpack])(a).fill(3),
    "dlpack": lambda rng, a, b: torch.from_dlpack(torch.utils.dlpack.to_dlpack(a)),
    "copy into": lambda rng, a, b: a.copy_(b),
    "out": lambda rng, a, b: torch.neg(torch.ones_like(a), out=a),
    "noise": lambda rng, a, b: a + torch.randn_like(a),
    "spectrum": lambda rng, a, b: torch.linalg.svdvals(a),
    "set data": set_data,
    "pickle": lambda rng, a, b: rng.choice(
        [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
    )(a),
    "parameter": lambda rng, a, b: torch.nn.Parameter(a).sum().item(),
    "gradient": lambda rng, a, b: torch.autograd.grad(
        ((x := a.float().clone().requires_grad_()) * x).sum(), x
    )[0],
    "to image": lambda rng, a, b: F1.to_pil_image(a),
    "thread": lambda rng, a, b: run_in_thread(lambda: a.mul_(2)),
}
IMAGE_CALLS, TENSOR_CALLS = (
    {**TRACED_IMAGE_CALLS, **UNTRACED_IMAGE_CALLS},
    {**TRACED_TENSOR_CALLS, **UNTRACED_TENSOR_CALLS},
)


def get_metadata(value):
    """Returns everything observable about `value` except its pixels."""
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, dict(value.info), value.format
    if isinstance(value, torch.Tensor):
        layout = tuple(value.shape), value.stride(), value.storage_offset()
        return type(value), value.dtype, layout, value.requires_grad
    return value


class ProgramDataset:
    """Sample 0 runs `steps`. Sample 1 reruns them in a later batch, on the same values if `keeps_values`."""

    def __init__(self, steps, seed, keeps_values):
        self.steps, self.seed, self.keeps_values, self.images, self.tensors = (
            steps,
            seed,
            keeps_values,
            [],
            [],
        )

    def __len__(self):
        return 2

    def __getitem__(self, index):
        rng, log = random.Random(self.seed + index), []
        images, tensors = (self.images, self.tensors) if self.keeps_values else ([], [])
        calls = [
            lambda: Image.open(io.BytesIO(rng.choice(FILES))),
            lambda: images[-1].convert("RGB"),
            lambda: rng.choice([F1.to_tensor, F1.pil_to_tensor, F2.to_image])(images[-1]),
        ]
        for is_for_tensors, name in self.steps:
            table, values = (TENSOR_CALLS, tensors) if is_for_tensors else (IMAGE_CALLS, images)
            calls.append(
                lambda call=table[name], candidates=values: call(
                    rng, rng.choice([*candidates, candidates[-1], candidates[-1]]), rng.choice(candidates)
                )
            )
        for call in calls:
            result = get_result_or_error(call)
            log.append(get_metadata(result))
            if isinstance(result, Image.Image | torch.Tensor):
                (images if isinstance(result, Image.Image) else tensors).append(result)
        return log, images[:], tensors[:]


def describe_sample(sample):
    log, images, tensors = sample
    pixels = [(get_result_or_error(image.tobytes), get_metadata(image)) for image in images]
    return (
        log,
        pixels,
        [(get_metadata(tensor), tensor.detach().clone(), vars(tensor).copy()) for tensor in tensors],
    )


def program_steps(*tables):
    names = [
        (table in (TRACED_TENSOR_CALLS, UNTRACED_TENSOR_CALLS), name) for table in tables for name in table
    ]
    return st.sampled_from(names)


TRACED_STEPS = program_steps(TRACED_IMAGE_CALLS, TRACED_TENSOR_CALLS)
PROGRAMS = st.one_of(
    st.lists(TRACED_STEPS, max_size=10),
    st.lists(program_steps(TRACED_TENSOR_CALLS), min_size=3, max_size=12),
    st.lists(TRACED_STEPS | program_steps(UNTRACED_IMAGE_CALLS, UNTRACED_TENSOR_CALLS), max_size=14),
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("max_retained_bytes", [0, 1 << 30], ids=["precomputed", "retained"])
@pytest.mark.parametrize("is_inference_mode", [False, True])
@limit_examples(300)
@given(PROGRAMS, st.integers(0, 1 << 20), st.booleans())
def test_program_results_match_eager_execution(
    max_retained_bytes, is_inference_mode, program, seed, keeps_values
):
    runs = []
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode(is_inference_mode):
        patch.setattr(trace, "_MAX_RETAINED_BYTES", max_retained_bytes)
        for Loader in (FastDataLoader, DataLoader):
            seed_all(seed)
            loader = Loader(
                ProgramDataset(program, seed, keeps_values), None, collate_fn=lambda sample: sample
            )
            runs.append((list(map(describe_sample, loader)), get_rng_states()))
    assert_same(*runs)


class TwoTensorDataset:
    """Each sample has two tensors made from one image, and that image."""

    def __init__(self, convert):
        self.convert = convert

    def __len__(self):
        return 3

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(FILES[6 * index])).convert("RGB")
        return [self.convert(image.resize((20, 16 + extra_height))) for extra_height in (0, 1)], image


class ProgramCollator:
    """Runs the calls in `names` on a batch's tensors, and returns some results. It may retain one."""

    def __init__(self, names, seed):
        self.names, self.seed, self.retained = names, seed, []

    def __call__(self, samples):
        rng, log = random.Random(self.seed), []
        sample_tensors = [sample_tensors[0] for sample_tensors, _ in samples]
        tensors = [
            samples[0][0][1],
            sample_tensors[-1],
            rng.choice([torch.stack, default_collate])(sample_tensors),
        ]
        for name in self.names:
            operands = rng.choice([*tensors, tensors[-1]]), rng.choice(tensors)
            result = get_result_or_error(functools.partial(TENSOR_CALLS[name], rng, *operands))
            log.append(get_metadata(result))
            tensors += [result] if isinstance(result, torch.Tensor) else []
        self.retained += rng.choices(tensors, k=rng.randrange(2))
        return log, [], [tensors[-1], *rng.choices(tensors, k=rng.randrange(3))]


@pytest.mark.filterwarnings("ignore")
@limit_examples(300)
@given(
    st.lists(st.sampled_from([*TRACED_TENSOR_CALLS] * 4 + [*UNTRACED_TENSOR_CALLS]), max_size=7),
    st.integers(0, 1 << 20),
    st.sampled_from([F1.to_tensor, F1.pil_to_tensor, F2.to_image]),
)
def test_collate_fn_results_match_eager_execution(names, seed, convert):
    runs = []
    for Loader in (FastDataLoader, DataLoader):
        seed_all(seed)
        (batch,) = Loader(
            TwoTensorDataset(convert), 3, collate_fn=(collation := ProgramCollator(names, seed))
        )
        before = describe_sample(batch)
        get_result_or_error(batch[2][0].detach().zero_)  # must be visible in every alias
        runs.append(
            (before, describe_sample(batch), describe_sample(([], [], collation.retained)), get_rng_states())
        )
    assert_same(*runs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("is_for_tensors", "table"), [(False, TRACED_IMAGE_CALLS), (True, TRACED_TENSOR_CALLS)]
)
def test_traced_calls_do_not_always_materialize(is_for_tensors, table):
    """Otherwise the tests above would compare Pillow with itself. Some arguments materialize on purpose."""
    for name in table:
        for seed in range(30):
            loader = FastDataLoader(
                ProgramDataset([(is_for_tensors, name)] * 2, seed, False), None, collate_fn=lambda x: x
            )
            log = next(iter(loader))[0]
            calls = [row["call"] for row in get_counters(loader)["forced"]]
            if calls == ["the end of the batch"] and not any(isinstance(entry, str) for entry in log):
                break
        else:
            pytest.fail(f"{name} materialized its input for every seed")
