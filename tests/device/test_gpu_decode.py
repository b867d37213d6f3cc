"""Contract 11: with `gpu_decode`, the loader gives torch's batches. The device is the CPU kernel emulator."""

import dataclasses
import itertools
import random
import warnings

import PIL
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

import fastload
from benchmarks.recipes import RECIPES
from fastload import FastDataLoader, ResumableDataLoader
from fastload.device import prefetcher
from fastload.image.gpu import builder, offload, program
from fastload.image.gpu.kernel_source import get_kernel_source
from fastload.metrics.counters import CpuDecodeReason
from tests.helpers.fake_cuda import FakeStream, disable_host_waits, simulate_training
from tests.helpers.library_mutation import set_validated
from tests.helpers.oracle import assert_same, assert_same_run, get_counters, run_epochs, seed_all, wait_until
from tests.helpers.sample_data import (
    RandomDataset,
    create_damaged_jpeg,
    create_edge_case_files,
    create_image,
    encode_image,
    write_image_folder,
)
from tests.helpers.transform_pipelines import (
    AUGMENTATION_POLICIES,
    SAMPLE_STRUCTURES,
    HandwrittenImageDataset,
)

IS_PILLOW_SIMD = "post" in PIL.__version__
pytestmark = pytest.mark.filterwarnings(
    "ignore:gpu_decode is off" if IS_PILLOW_SIMD else "error:gpu_decode is off"
)
needs_pillow = pytest.mark.skipif(IS_PILLOW_SIMD, reason="Pillow-SIMD fails the self-test")

SMALL_CROP_TRANSFORM = T.Compose(
    [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.4], [0.2])]
)


def count_decode_paths(loader):
    """Returns how many images the GPU decoded, and how many the CPU decoded for each reason."""
    counters = get_counters(loader)
    cpu_counts = {CpuDecodeReason(row["reason"]).name: row["count"] for row in counters["images_on_host"]}
    return {"GPU": counters["images_on_gpu"], **cpu_counts}


def assert_matches_torch(dataset, *arguments, epoch_count=1, **keywords):
    """Compares `epoch_count` epochs with torch's, and returns the fastload loader."""
    loaders = []

    def script(loader_class):
        loaders.append(loader_class(dataset, *arguments, **keywords))
        return run_epochs(loaders[-1], epoch_count)

    assert_same_run(script, gpu_decode=True)
    return loaders[0]


@pytest.fixture(scope="module")
def corrupt_photo_directory(photo_directory, tmp_path_factory):
    files = [path.read_bytes() for path in sorted(photo_directory.glob("*/*"))]
    return write_image_folder(tmp_path_factory.mktemp("damaged"), [*files[:15], *[create_damaged_jpeg()] * 3])


@needs_pillow
@pytest.mark.parametrize("name", RECIPES)
def test_benchmark_transforms_run_on_the_gpu(fake_cuda, photo_directory, name):
    loader = assert_matches_torch(ImageFolder(photo_directory, RECIPES[name]()), 6, True, num_workers=1)
    assert (
        count_decode_paths(loader) == {"GPU": 18}
        and not get_counters(loader)["native"]
        and not fake_cuda.data_races
    )
    assert "GPU decoding: on" in str(loader.report()) and "decoded on the GPU: 18." in str(loader.report())


@needs_pillow
@pytest.mark.parametrize(("name", "version"), list(zip(AUGMENTATION_POLICIES, itertools.cycle([T, v2]))))
def test_augmentation_policies_run_on_the_gpu(fake_cuda, photo_directory, name, version):
    steps = [
        version.Resize((48, 48)),
        AUGMENTATION_POLICIES[name](version),
        version.ToTensor(),
        lambda x: x * 2 - 1,
    ]
    dataset = ImageFolder(photo_directory, version.Compose(steps))
    assert count_decode_paths(assert_matches_torch(dataset, 6, epoch_count=2)) == {"GPU": 36}


@needs_pillow
@pytest.mark.parametrize("name", SAMPLE_STRUCTURES)
def test_a_hand_written_dataset_of_any_structure(fake_cuda, photo_directory, name):
    assert count_decode_paths(
        assert_matches_torch(HandwrittenImageDataset(photo_directory, SAMPLE_STRUCTURES[name][1]), 9)
    ) == {"GPU": 18}


@needs_pillow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_any_dtype_and_size_with_erasing(fake_cuda, photo_directory, dtype):
    steps = [
        T.Grayscale(),
        T.Resize((13, 31)),
        T.PILToTensor(),
        lambda x: x.to(dtype),
        T.RandomErasing(value=7),
    ]
    assert count_decode_paths(assert_matches_torch(ImageFolder(photo_directory, T.Compose(steps)), 5)) == {
        "GPU": 18
    }


@needs_pillow
@pytest.mark.parametrize("pack_format", ["pack", "lmdb"])
def test_packs_and_lmdb(fake_cuda, large_photo_directory, tmp_path, pack_format):
    fastload.pack(large_photo_directory, tmp_path / "data", format=pack_format)
    dataset = (fastload.PackedImageFolder if pack_format == "pack" else fastload.LMDBImageFolder)(
        tmp_path / "data", SMALL_CROP_TRANSFORM
    )
    loader = assert_matches_torch(dataset, 6, num_workers=2)
    assert (
        count_decode_paths(loader).keys() == {"GPU", "UNSUPPORTED_JPEG"}
        and count_decode_paths(loader)["GPU"] >= 17
        and sum(count_decode_paths(loader).values()) == 23
    )


@needs_pillow
def test_iterable_dataset_with_persistent_workers(fake_cuda, photo_directory):
    class IterableImageDataset(IterableDataset):
        def __iter__(self):
            return map(HandwrittenImageDataset(photo_directory, SMALL_CROP_TRANSFORM).__getitem__, range(18))

    loader = assert_matches_torch(
        IterableImageDataset(), 4, num_workers=2, persistent_workers=True, epoch_count=2
    )
    assert count_decode_paths(loader) == {"GPU": 72}


@needs_pillow
@pytest.mark.parametrize("worker_count", [0, 2])
def test_unsupported_files_fall_back_to_the_cpu_within_the_batch(fake_cuda, tmp_path, worker_count):
    dataset = ImageFolder(
        write_image_folder(tmp_path, [*create_edge_case_files().values(), create_damaged_jpeg()]),
        SMALL_CROP_TRANSFORM,
    )
    assert count_decode_paths(assert_matches_torch(dataset, 14, num_workers=worker_count)) == {
        "GPU": 7,
        "UNSUPPORTED_JPEG": 6,
        "CORRUPT_DATA": 1,
    }


def apply_every_third_call(other_transform):
    call_counter = itertools.count()
    return lambda image: (
        other_transform(image) if next(call_counter) % 3 == 0 else SMALL_CROP_TRANSFORM(image)
    )


CPU_FALLBACK_TRANSFORMS = {
    "MATERIALIZED": lambda image: SMALL_CROP_TRANSFORM(image).exp(),
    "UNSUPPORTED_OPERATION": lambda image: SMALL_CROP_TRANSFORM(
        T.Pad(30, padding_mode="reflect")(image.resize((30, 30)))
    ),
}


@needs_pillow
@pytest.mark.parametrize("reason", CPU_FALLBACK_TRANSFORMS)
def test_counters_report_the_cpu_fallback_reason(fake_cuda, photo_directory, reason):
    loader = assert_matches_torch(
        ImageFolder(photo_directory, apply_every_third_call(CPU_FALLBACK_TRANSFORMS[reason])), 9
    )
    assert count_decode_paths(loader) == {
        "GPU": 12,
        reason: 6,
    } and f"6: {CpuDecodeReason[reason].value}" in str(loader.report())


@dataclasses.dataclass
class CustomContainer:
    values: list


def stack_images(rows):
    return torch.stack([image for image, _ in rows])


def copy_images(rows):
    images = torch.zeros(len(rows), 3, 24, 24)
    for index, (image, _) in enumerate(rows):
        images[index] += image
    return images


COLLATE_FUNCTIONS = {
    "stacks": (
        "GPU",
        lambda rows: {"pixel_values": stack_images(rows), "labels": torch.tensor([y for _, y in rows])},
    ),
    "stacks and halves": ("GPU", lambda rows: stack_images(rows).contiguous().half()),
    "crops and pads": (
        "GPU",
        lambda rows: torch.nn.functional.pad(stack_images(rows)[..., 3:, :20], (1, 2, 3, 0), value=9),
    ),
    "filters": ("GPU", lambda rows: tuple(default_collate([row for row in rows if row is not None]))),
    "mixes": ("COLLATE_FN", lambda rows: v2.MixUp(num_classes=3)(*default_collate(rows))),
    "copies": ("COLLATE_FN", copy_images),
    "stacks along another axis": ("COLLATE_FN", lambda rows: torch.stack([x for x, _ in rows], 1)),
    "lays out channels last": (
        "NOT_STACKED",
        lambda rows: stack_images(rows).to(memory_format=torch.channels_last),
    ),
    "hides": ("NOT_STACKED", lambda rows: CustomContainer([stack_images(rows)])),
    "lists": ("NOT_STACKED", lambda rows: tuple(zip(*rows, strict=True))),
}


@needs_pillow
@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize("name", COLLATE_FUNCTIONS)
def test_custom_collate_fn(fake_cuda, large_photo_directory, name, worker_count):
    expected_path, collate_fn = COLLATE_FUNCTIONS[name]
    loader = assert_matches_torch(
        ImageFolder(large_photo_directory, SMALL_CROP_TRANSFORM),
        12,
        collate_fn=collate_fn,
        num_workers=worker_count,
    )
    assert {name: count for name, count in count_decode_paths(loader).items() if count} == {
        expected_path: 17,
        "UNSUPPORTED_JPEG": 6,
    }
    assert ("GPU decoding: on" in str(loader.report())) == (expected_path == "GPU")


@needs_pillow
def test_stack_retained_by_collate_fn_is_materialized(fake_cuda, photo_directory):
    def script(loader_class):
        retained_batches = []

        def collate(rows):
            retained_batches.append(images := stack_images(rows))
            rows[0][0].zero_()  # must not affect the stacked tensor
            return images

        return list(
            loader_class(ImageFolder(photo_directory, SMALL_CROP_TRANSFORM), 9, collate_fn=collate)
        ), retained_batches

    assert_same_run(script, gpu_decode=True)


@needs_pillow
def test_a_stack_that_is_returned_twice_is_one_tensor(fake_cuda, photo_directory):
    loader = FastDataLoader(
        ImageFolder(photo_directory, SMALL_CROP_TRANSFORM),
        18,
        collate_fn=lambda rows: [stack_images(rows)] * 2,
        gpu_decode=True,
    )
    ((first, second),) = loader
    assert first is second and count_decode_paths(loader) == {"GPU": 18}


def test_batch_without_images_is_unchanged(fake_cuda):
    def collate(rows):
        (marked := torch.ones(2)).note = "kept"
        (cyclic_container := CustomContainer([marked])).values.append(cyclic_container)
        return marked, marked, torch.arange(4).expand(3, -1), cyclic_container

    (batch,) = FastDataLoader([0], collate_fn=collate, gpu_decode=True)
    assert batch[0] is batch[1] is batch[3].values[0] and batch[0].note and batch[2].stride() == (0, 1)


@needs_pillow
def test_a_batch_is_split_to_fit_the_scratch_memory(fake_cuda, large_photo_directory, monkeypatch):
    iter(FastDataLoader([], gpu_decode=True))  # run the self-test first
    for module in (builder, prefetcher):
        monkeypatch.setattr(module, "MAX_SCRATCH_BYTES", 800_000)
    sizes, run_on_device = [], program.GpuProgram.run_on_device
    monkeypatch.setattr(
        program.GpuProgram, "run_on_device", lambda *a: sizes.append(len(a[3])) or run_on_device(*a)
    )
    resize_transform = T.Compose([T.Resize((20, 20)), T.ToTensor()])
    loader = assert_matches_torch(
        ImageFolder(
            large_photo_directory, lambda image: [resize_transform(image), SMALL_CROP_TRANSFORM(image)]
        ),
        23,
    )
    assert (
        min(count_decode_paths(loader)["GPU"], count_decode_paths(loader)["TOO_LARGE"]) >= 3
        and max(sizes) == 800_000
    )
    assert [name for name, *_ in fake_cuda.launches].count("entropy") > 5 and not fake_cuda.data_races


@needs_pillow
def test_file_bytes_per_batch_are_limited(fake_cuda, photo_directory, monkeypatch):
    sizes = [path.stat().st_size for path in sorted(photo_directory.glob("*/*"))]
    iter(FastDataLoader([], gpu_decode=True))  # run the self-test first
    monkeypatch.setattr(offload, "MAX_BATCH_BYTES", sum(sizes[:5]))
    assert count_decode_paths(
        assert_matches_torch(ImageFolder(photo_directory, SMALL_CROP_TRANSFORM), 18)
    ) == {"GPU": 5, "TOO_LARGE": 13}


@needs_pillow
@pytest.mark.parametrize("worker_count", [0, 1])
def test_without_device_the_batch_is_pinned_and_unshared(fake_cuda, photo_directory, worker_count):
    dataset = HandwrittenImageDataset(
        photo_directory, lambda image: (SMALL_CROP_TRANSFORM(image), 3, ("name", random.random()))
    )
    batches = list(FastDataLoader(dataset, 6, num_workers=worker_count, gpu_decode=True))
    tensors = [tensor for images, labels, _ in batches for tensor in (images, labels)]
    assert all(fake_cuda.is_pinned(tensor) and not fake_cuda.is_on_device(tensor) for tensor in tensors)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 6
    assert type(batches[0][2][0]) is type(next(iter(DataLoader(dataset, 6)))[2][0])


@needs_pillow
@pytest.mark.parametrize("collate_fn", [None, lambda rows: default_collate(rows)])
def test_keep_on_host(fake_cuda, photo_directory, collate_fn):
    arguments = {
        "dataset": HandwrittenImageDataset(photo_directory, lambda image: [SMALL_CROP_TRANSFORM(image), 1]),
        "batch_size": 18,
        "collate_fn": collate_fn,
    }
    seed_all(0)
    ((images, labels),) = loader = FastDataLoader(
        **arguments, device="cuda", keep_on_host=[0], gpu_decode=True
    )
    seed_all(0)
    assert_same(images, next(iter(DataLoader(**arguments)))[0])
    assert fake_cuda.is_on_device(labels) and count_decode_paths(loader) == {"GPU": 0, "NOT_STACKED": 18}


@dataclasses.dataclass
class CountingTransform:
    count: torch.Tensor

    def __call__(self, label):
        self.count += 1
        return label


def run_training_epochs(fake_cuda, directory, worker_count, uses_side_streams=False):
    """Returns what the training kernels read in three epochs, and torch's batches."""
    dataset = ImageFolder(directory, SMALL_CROP_TRANSFORM)
    seed_all(0)
    loader = FastDataLoader(dataset, 2, True, num_workers=worker_count, device="cuda", gpu_decode=True)
    streams = [FakeStream(fake_cuda), FakeStream(fake_cuda)] if uses_side_streams else None
    actual = simulate_training(fake_cuda, itertools.chain(loader, loader, loader), streams=streams)
    seed_all(0)
    reference_loader = DataLoader(dataset, 2, True, num_workers=worker_count)
    return actual, [
        field
        for batch in itertools.chain(reference_loader, reference_loader, reference_loader)
        for field in batch
    ]


@pytest.mark.parametrize("uses_side_streams", [False, True])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_batch_stays_on_the_device_without_a_data_race(
    fake_cuda, corrupt_photo_directory, worker_count, uses_side_streams
):
    iter(FastDataLoader([], gpu_decode=True))
    self_test_block_count = len(fake_cuda.blocks)
    assert_same(*run_training_epochs(fake_cuda, corrupt_photo_directory, worker_count, uses_side_streams))
    assert not fake_cuda.data_races and len(fake_cuda.blocks) - self_test_block_count < 70


@needs_pillow
@pytest.mark.parametrize("removed_method", ["wait_on_stream", "record_stream"])
def test_fake_cuda_detects_missing_synchronization_of_outputs(
    fake_cuda, corrupt_photo_directory, removed_method
):
    setattr(fake_cuda, removed_method, lambda *_: None)
    run_training_epochs(fake_cuda, corrupt_photo_directory, 0)
    assert fake_cuda.data_races


@needs_pillow
@pytest.mark.parametrize("should_wait", [True, False])
@pytest.mark.parametrize(
    ("device", "waiting_method"), [("cuda", "_finish_transfer"), (None, "_finish_copy_to_host")]
)
def test_error_flags_are_read_only_after_their_copy_completes(
    fake_cuda, photo_directory, device, waiting_method, should_wait
):
    loader = FastDataLoader(
        ImageFolder(photo_directory, SMALL_CROP_TRANSFORM), 18, device=device, gpu_decode=True
    )
    iter(loader)
    if not should_wait:
        disable_host_waits(fake_cuda, waiting_method)
    list(loader)
    assert count_decode_paths(loader) == ({"GPU": 18} if should_wait else {"GPU": 0, "CORRUPT_DATA": 18})


@needs_pillow
@pytest.mark.parametrize("device", ["cuda", None])
def test_next_batch_is_enqueued_before_waiting_for_error_flags(fake_cuda, tmp_path, device):
    files = [create_damaged_jpeg() if n % 2 else encode_image(create_image(40, 50, n)) for n in range(12)]
    fetch_count = torch.zeros(1).share_memory_()
    dataset = ImageFolder(
        write_image_folder(tmp_path, files), SMALL_CROP_TRANSFORM, CountingTransform(fetch_count)
    )
    iter(FastDataLoader([], gpu_decode=True))  # run the self-test first
    launch_counts_at_waits, initial_context_count, initial_launch_count = (
        [],
        fake_cuda.context_entry_count,
        len(fake_cuda.launches),
    )
    bind_thread, wait = fake_cuda.bind_current_thread, fake_cuda.wait_on_host
    # The transfer thread starts only once the worker has sent two batches and is fetching the third.
    fake_cuda.bind_current_thread = lambda: (wait_until(lambda: fetch_count.item() > 4), bind_thread())
    fake_cuda.wait_on_host = lambda event: (
        launch_counts_at_waits.append(len(fake_cuda.launches) - initial_launch_count),
        wait(event),
    )
    seed_all(0)
    loader = FastDataLoader(dataset, 2, num_workers=1, prefetch_factor=3, device=device, gpu_decode=True)
    actual = (
        simulate_training(fake_cuda, loader)
        if device
        else [field.clone() for batch in loader for field in batch]
    )
    seed_all(0)
    assert_same(actual, [field for batch in DataLoader(dataset, 2, num_workers=1) for field in batch])
    assert launch_counts_at_waits[0] == 2 * 4 and fake_cuda.context_entry_count - initial_context_count == 6
    assert count_decode_paths(loader) == {"GPU": 6, "CORRUPT_DATA": 6} and not fake_cuda.data_races


@needs_pillow
def test_fake_cuda_detects_delivery_before_corrections(fake_cuda, corrupt_photo_directory, monkeypatch):
    finish = prefetcher.CudaPrefetcher._finish_transfer
    monkeypatch.setattr(
        prefetcher.CudaPrefetcher, "_finish_transfer", lambda *a: finish(*a)._replace(event=a[1].event)
    )
    loader = FastDataLoader(
        ImageFolder(corrupt_photo_directory, SMALL_CROP_TRANSFORM), 18, device="cuda", gpu_decode=True
    )
    simulate_training(fake_cuda, loader)
    assert fake_cuda.data_races


@needs_pillow
def test_out_of_memory_during_correction_loses_no_batch(fake_cuda, corrupt_photo_directory, monkeypatch):
    compute_corrections = program.GpuProgram.compute_corrections

    def raise_out_of_memory(*arguments):
        compute_corrections(*arguments)
        raise torch.OutOfMemoryError

    loader = FastDataLoader(
        ImageFolder(corrupt_photo_directory, SMALL_CROP_TRANSFORM), 18, device="cuda", gpu_decode=True
    )
    iter(loader)
    monkeypatch.setattr(program.GpuProgram, "compute_corrections", raise_out_of_memory)
    seed_all(0)
    with pytest.warns(RuntimeWarning, match="ran out"):
        actual = simulate_training(fake_cuda, loader)
    seed_all(0)
    assert_same(actual, next(iter(DataLoader(loader.dataset, 18))))
    assert count_decode_paths(loader) == {"GPU": 0, "OUT_OF_MEMORY": 18} and not fake_cuda.data_races


@needs_pillow
def test_fake_cuda_detects_scratch_use_outside_the_copy_stream(fake_cuda, photo_directory):
    loader = FastDataLoader(ImageFolder(photo_directory, SMALL_CROP_TRANSFORM), 6, gpu_decode=True)
    iter(loader)
    fake_cuda.use_copy_stream = lambda: fake_cuda.use_stream(FakeStream(fake_cuda))
    fake_cuda.wait_on_host = lambda _: fake_cuda.run_until_event(fake_cuda.active_stream.enqueue_work())
    fake_cuda.record_event = lambda: fake_cuda.active_stream.enqueue_work()
    list(loader)
    assert fake_cuda.data_races


def get_source_with_wrong_rounding(*_):
    return get_kernel_source().replace("(sum + (1 << (WEIGHT_BITS - 1)))", "(sum)")


def raise_compile_error(*_):
    raise RuntimeError("NVRTC_ERROR_COMPILATION")


@pytest.mark.parametrize("fault", ["a mismatch", "a compile error", "no memory"])
def test_failed_self_test_warns_once_and_falls_back_to_the_cpu(
    fake_cuda, photo_directory, monkeypatch, fault
):
    if fault == "a mismatch":
        monkeypatch.setattr(program, "get_kernel_source", get_source_with_wrong_rounding)
    elif fault == "a compile error":
        fake_cuda.launch_kernel = raise_compile_error
    else:
        fake_cuda.max_allocation_bytes = 1000
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaders = [
            assert_matches_torch(
                ImageFolder(photo_directory, SMALL_CROP_TRANSFORM), 6, num_workers=n, epoch_count=2
            )
            for n in (0, 1)
        ]
    (message,) = [str(warning.message) for warning in caught if "gpu_decode" in str(warning.message)]
    assert {"a mismatch": "resize differs", "a compile error": "NVRTC", "no memory": "memory"}[
        fault
    ] in message
    for loader in loaders:
        assert count_decode_paths(loader) == {"GPU": 0} and "GPU decoding: off: the kernels" in str(
            loader.report()
        )


@needs_pillow
@pytest.mark.parametrize("device", [None, "cuda"])
def test_out_of_memory_during_an_epoch_loses_no_batch(fake_cuda, tmp_path, device):
    files = [encode_image(create_image(*[40 if n < 8 else 500] * 2, n)) for n in range(28)]
    files[11] = encode_image(create_image(40, 40), "PNG")
    transform = T.Compose([T.Resize(24), T.ToTensor(), T.RandomErasing(value="random")])
    iter(FastDataLoader([], gpu_decode=True))  # run the self-test first
    dataset, fake_cuda.max_allocation_bytes = (
        ImageFolder(write_image_folder(tmp_path, files, 1), transform),
        2 << 20,
    )
    loader = FastDataLoader(dataset, 2, num_workers=1, device=device, gpu_decode=True)
    seed_all(0)
    with pytest.warns(RuntimeWarning, match="ran out") as caught:
        actual = (
            simulate_training(fake_cuda, loader) if device else [field for batch in loader for field in batch]
        )
    seed_all(0)
    assert_same(actual, [field for batch in DataLoader(dataset, 2, num_workers=1) for field in batch])
    # Python 3.12 and later also warn about fork().
    assert sum("use of fork()" not in str(warning.message) for warning in caught) == 1
    assert (
        count_decode_paths(loader)["GPU"] == 8
        and count_decode_paths(loader)["OUT_OF_MEMORY"] >= 2
        and not fake_cuda.data_races
    )
    assert get_counters(loader)["native"]["to_tensor"] >= 10  # the workers computed the later batches
    assert "GPU decoding: off: the GPU, or pinned memory, ran out" in str(loader.report())


@needs_pillow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("decodes_to_tensors", [False, True])
def test_an_mpo_goes_to_the_gpu_and_a_png_does_not(fake_cuda, allow_small_pngs, tmp_path, decodes_to_tensors):
    image = create_image(70, 80)
    files = [
        encode_image(image, "MPO", save_all=True, append_images=[create_image(30, 20)]),
        encode_image(image, "PNG"),
    ]
    options = {"loader": decode_image} if decodes_to_tensors else {"transform": SMALL_CROP_TRANSFORM}
    loader = assert_matches_torch(ImageFolder(write_image_folder(tmp_path, files * 3), **options), 3)
    assert (
        count_decode_paths(loader) == {"GPU": 3, "UNSUPPORTED_JPEG": 3}
        and get_counters(loader)["native"]["decode_png"] == 3
    )


def test_wide_self_test_passes_on_an_unvalidated_library(fake_cuda, allow_fallback, monkeypatch):
    set_validated(monkeypatch, False)
    loader = FastDataLoader([], gpu_decode=True)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert not list(loader)
    assert not loader.report().to_dict()["fallbacks"]


def test_self_test_runs_once_and_consumes_no_random_numbers(fake_cuda):
    assert_same_run(lambda loader_class: run_epochs(loader_class(RandomDataset(4), 2)), gpu_decode=True)
    launch_count = len(fake_cuda.launches)
    list(FastDataLoader(RandomDataset(4), gpu_decode=True))
    assert launch_count == len(fake_cuda.launches) > 0


@needs_pillow
def test_gpu_decode_with_install_and_resumable_loader(fake_cuda, photo_directory):
    dataset = ImageFolder(photo_directory, SMALL_CROP_TRANSFORM)
    fastload.install(gpu_decode=True)
    try:
        seed_all(0)
        batches = list(loader := DataLoader(dataset, 6, num_workers=1))
        assert count_decode_paths(loader) == {"GPU": 18}
    finally:
        fastload.uninstall()
    seed_all(0)
    assert_same(batches, list(DataLoader(dataset, 6, num_workers=1)))
    runs = []
    for gpu_decode in (True, None):
        seed_all(0)
        runs.append(list(ResumableDataLoader(dataset, 6, True, gpu_decode=gpu_decode)))
    assert_same(*runs)


def test_gpu_decode_is_off_by_default_and_recommended_when_cpu_bound(fake_cuda, photo_directory):
    loader = FastDataLoader(ImageFolder(photo_directory, RECIPES["timm-default"]()), 3, num_workers=1)
    run_epochs(loader)
    assert not fake_cuda.launches and count_decode_paths(loader) == {"GPU": 0}
    assert "Try gpu_decode=True" in str(loader.report())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_iter_raises_and_gpu_decode_is_not_recommended(photo_directory):
    loader = FastDataLoader(
        ImageFolder(photo_directory, SMALL_CROP_TRANSFORM), 3, num_workers=1, gpu_decode=True
    )
    with pytest.raises(RuntimeError, match="gpu_decode=True needs a CUDA device"):
        iter(loader)
    loader.gpu_decode = None
    assert len(list(loader)) == 6 and "gpu_decode=" not in str(loader.report())
    with pytest.raises(TypeError, match="gpu_decode must be True, False or None, but got 'cuda'"):
        FastDataLoader([], gpu_decode="cuda")
