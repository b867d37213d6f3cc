"""Lists every patch that fastload applies to another library, and when. Mirrored in docs/patches.md.

The comment above each group names the module that defines its replacements. Only listed targets can be
patched.
"""

from fastload.system.monkeypatch import PatchGroup


def _prefix_names(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


# Applied while a batch is traced, and effective only in the fetching thread. (tracing/)
IMAGE_PATCHES = PatchGroup(
    *_prefix_names(
        "PIL.Image:Image.", "load copy convert crop transpose resize transform point filter tobytes _im im"
    ),
    "PIL.Image:blend",
    "PIL.ImageFile:ImageFile.load",
    *_prefix_names("PIL.ImageEnhance:", "Brightness.__init__ Contrast.__init__"),
    *_prefix_names("PIL.ImageOps:", "expand autocontrast equalize"),
    *_prefix_names("torchvision.transforms._functional_pil:", "adjust_hue to_grayscale pad"),
    *_prefix_names("torchvision.transforms.functional:", "to_tensor pil_to_tensor"),
    "torchvision.transforms.v2.functional:to_dtype_image",
    "torchvision.transforms.functional:gaussian_blur",
    *_prefix_names(
        "torchvision.transforms.v2.functional._misc:", "gaussian_blur_image _gaussian_blur_image_pil"
    ),
    "torchvision.transforms:Compose.__call__",
    "torchvision.transforms.v2:Compose.forward",
    *_prefix_names("torchvision.io.image:torch.ops.image.", "decode_image decode_jpeg decode_png"),
    *_prefix_names("torchcodec.decoders._image_decoders:", "_decode_jpeg _decode_png"),
    *_prefix_names("cv2:", "imread imdecode"),
    *_prefix_names("PIL.", "Image:_getdecoder TiffImagePlugin:TiffImageFile._load_libtiff"),
    *_prefix_names("PIL.", "_webp:WebPAnimDecoder _avif:AvifDecoder"),
    *_prefix_names("numpy:", "load lib.npyio.NpzFile.__getitem__"),
    "torch:load",
    "soundfile:read",
    "torch.nn.functional:interpolate",
    "torch._dynamo.eval_frame:_callback_from_stance",  # called on entry to compiled code
)

# These access a tensor's memory or autograd state without going through torch's dispatcher.
MATERIALIZING_TARGETS = (
    *_prefix_names("torch:Tensor.", "numpy tolist data_ptr const_data_ptr untyped_storage apply_ map_ map2_"),
    *_prefix_names("torch:Tensor.", "__reduce_ex__ __deepcopy__ __dlpack__ _make_subclass"),
    *_prefix_names("torch:Tensor.", "register_hook retain_grad"),
    *_prefix_names("torch:", "to_dlpack utils.swap_tensors"),
    "torch.utils.dlpack:to_dlpack",
    # Some of these select a different algorithm for a tensor that dispatches to Python.
    *_prefix_names("torch.linalg:", "svdvals eigvals eigvalsh norm matrix_norm matrix_rank cond"),
)

# Applied from a batch's first lazy tensor or array until its trace ends. (tracing/tensor_patches.py)
TENSOR_PATCHES = PatchGroup(
    *_prefix_names("torch:Tensor.", "__setitem__ as_subclass contiguous data requires_grad requires_grad_"),
    *MATERIALIZING_TARGETS,
)

# Applied while a fast path is compared with an unverified library, and effective only in that thread.
# (verification/isolation.py)
RANDOM_PATCHES = PatchGroup(
    *_prefix_names("random:", "random uniform randint randrange getrandbits choice choices sample shuffle"),
    *_prefix_names("random:", "gauss normalvariate betavariate triangular"),
    *_prefix_names("numpy.random:", "random random_sample rand randn randint uniform normal beta binomial"),
    *_prefix_names("numpy.random:", "choice shuffle permutation"),
)

# Applied while a batch is fetched from slow storage, and effective only in that thread.
# (prefetch/open_hook.py)
OPEN_PATCHES = PatchGroup("builtins:open")

# Applied for the lifetime of a worker, to stack batches in shared memory. (workers/worker_loop.py)
WORKER_PATCHES = PatchGroup(
    "torch.utils.data._utils.collate:collate_tensor_fn", "torch:UntypedStorage._new_shared"
)

ITERATOR_INIT_TARGET = "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__"

# Applied under `install()`, and while accelerate may rebuild a FastDataLoader. (iterator/dataloader_patch.py)
DATALOADER_PATCHES = PatchGroup(
    *_prefix_names("torch.utils.data:DataLoader.", "_get_iterator check_worker_number_rationality"),
    ITERATOR_INIT_TARGET,
)

# Applied under `fastload bench --script`, until the script first iterates a loader.
# (integrations/benchmark_hook.py)
BENCHMARK_PATCHES = PatchGroup("torch.utils.data:DataLoader.__init__", ITERATOR_INIT_TARGET)

# Applied while `pack` fetches a sample from a Dataset, to record each image's source file.
# (packing/provenance.py)
PACKING_PATCHES = PatchGroup("PIL.Image:open")
