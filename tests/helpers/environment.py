"""Removes the caller's settings from `os.environ` on import. Only conftest.py imports this module.

Libraries such as huggingface_hub read their variables when they are imported, so a fixture would be too late.
"""

import os
import re
import tempfile

# The Makefile selects a JPEG decoder and the pure-Python fallback with these.
_PRESERVED_VARIABLES = ("FASTLOAD_JPEG", "FASTLOAD_KERNEL")
_REMOVED_VARIABLE_PATTERNS = (
    r"FASTLOAD_.*",
    r"(HF|HUGGINGFACE|HUGGING_FACE|DATASETS|TRANSFORMERS|ACCELERATE|PL|LIGHTNING)_.*",
    r"(AWS|BOTO|S3FS|AZURE|GOOGLE|GCSFS|FSSPEC|MOTO)_.*|STORAGE_EMULATOR_HOST",
    r"(?i:(http|https|all|no)_proxy)",
    # Launchers of distributed jobs set these.
    r"(SLURM|OMPI|PMI|PMIX|MPI|MV2|TORCHELASTIC|MASTER)_.*|((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)",
    # Each of these disables a fast path, or changes what a decoder accepts.
    r"(MALLOC|OPENCV_IO|PILLOW|TORCH_FORCE)_.*|GLIBC_TUNABLES",
    r"TORCH_HOME",
)


def isolate_environment(cache_directory: str) -> None:
    """Removes the variables that configure the code under test, and moves caches to `cache_directory`."""
    for name in list(os.environ):
        if name not in _PRESERVED_VARIABLES and re.fullmatch("|".join(_REMOVED_VARIABLE_PATTERNS), name):
            del os.environ[name]
    os.environ["XDG_CACHE_HOME"] = cache_directory
    # These default to files in the caller's home directory.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "FSSPEC_CONFIG_DIR"):
        os.environ[name] = os.path.join(cache_directory, "nonexistent")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


CACHE_DIRECTORY = tempfile.mkdtemp(prefix="fastload-tests-")
isolate_environment(CACHE_DIRECTORY)
