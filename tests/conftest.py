from tests.helpers import environment  # must precede any library that reads environment variables

# isort: split
import gc
import math
import os
import shutil
from multiprocessing.reduction import ForkingPickler
from types import FunctionType

import PIL
import pytest
import torch
from hypothesis import HealthCheck, settings

from fastload.cache import factory
from fastload.image import png
from fastload.system import fallback
from fastload.verification import libraries, verifier
from tests.helpers.fake_cuda import install_fake_cuda
from tests.helpers.library_mutation import set_validated, start_new_job
from tests.helpers.sample_data import create_edge_case_files, create_image, encode_image, write_image_folder

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Sampled checks repeat calls at random, which would disturb tests that count them.
verifier.MAX_SAMPLING_INTERVAL = 1e18
if "post" not in PIL.__version__:  # Pillow-SIMD rounds differently, so some self-tests fail with it
    os.environ["FASTLOAD_STRICT"] = "1"
# torch waits this many seconds for each worker when an iterator is garbage collected.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 1.0


def pytest_addoption(parser):
    parser.addoption("--start-method", default="fork", help="start method of tests that do not specify one")
    parser.addoption(
        "--skip-probation", action="store_true", help="treat the installed libraries as validated"
    )


def pickle_by_value(pickler, value):
    """Pickles lambdas and local classes by value, since a spawned worker cannot import them."""
    import cloudpickle

    is_local = isinstance(value, type | FunctionType) and "<" in value.__qualname__
    return (cloudpickle.loads, (cloudpickle.dumps(value),)) if is_local else NotImplemented


def pytest_configure(config):
    config.addinivalue_line("markers", "fork: the test requires forked workers, or patches what they inherit")
    config.addinivalue_line("markers", "cached: enables the decode cache, which other tests disable")
    config.addinivalue_line("markers", "disk_reserve: keeps the decode cache's default disk reserve")
    config.addinivalue_line("markers", "disk_latency: lets the decode cache skip reads from a slow disk")
    torch.multiprocessing.set_start_method(config.getoption("--start-method"), force=True)
    torch.multiprocessing.set_forkserver_preload(
        ["torchvision", "fastload", "hypothesis", "tests.helpers.sample_data"]
    )
    if config.getoption("--start-method") != "fork":
        ForkingPickler.reducer_override = pickle_by_value


def pytest_unconfigure():
    shutil.rmtree(environment.CACHE_DIRECTORY, ignore_errors=True)


def pytest_collection_finish():
    # Otherwise every collection, including in forked workers, would traverse all imported libraries.
    gc.freeze()


@pytest.fixture(autouse=True)
def start_method(request):
    method = "fork" if request.node.get_closest_marker("fork") else request.config.getoption("--start-method")
    torch.multiprocessing.set_start_method(method, force=True)


@pytest.fixture
def allow_fallback(monkeypatch, tmp_path_factory):
    """Allows fallbacks, and uses an empty journal so that verification results affect no other test."""
    monkeypatch.setenv("FASTLOAD_STRICT", "0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    start_new_job(monkeypatch)
    yield
    fallback.drain_unreported()
    libraries.compute_fingerprint.cache_clear()


@pytest.fixture(autouse=True)
def skip_probation(request, monkeypatch):
    """Probation delivers the library's result, which would hide the differences that the tests look for."""
    if request.config.getoption("--skip-probation") and "allow_fallback" not in request.fixturenames:
        set_validated(monkeypatch, True)


@pytest.fixture(autouse=True)
def fresh_decode_cache(request, monkeypatch):
    """Disables the default decode cache unless marked `cached`. Tests share files and count decodes."""
    factory._caches_by_capacity.clear()
    factory._handles_by_capacity.clear()
    factory._final_headers.clear()
    factory._get_disabled_reasons.cache_clear()
    if not request.node.get_closest_marker("disk_latency"):  # a busy disk would turn hits into misses
        monkeypatch.setattr("fastload.cache.store._LATENCY_WINDOW_READS", math.inf)
    if not request.node.get_closest_marker("cached"):
        monkeypatch.setattr(factory, "_MIN_CAPACITY_BYTES", math.inf)
    elif not request.node.get_closest_marker("disk_reserve"):  # this machine's disk may be nearly full
        monkeypatch.setattr(factory, "_RESERVED_DISK_FRACTION", 0)


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """Eighteen JPEGs of various sizes and chroma subsamplings. Tests must not modify them."""
    files = [
        encode_image(create_image(60 + 7 * (n % 5), 55 + 11 * (n % 4), n), quality=90, subsampling=n % 3)
        for n in range(18)
    ]
    return write_image_folder(tmp_path_factory.mktemp("photos"), files)


@pytest.fixture
def allow_small_pngs(monkeypatch):
    """Lowers the fast path's size threshold, so that tests can use small PNGs."""
    monkeypatch.setattr(png, "MIN_DECODED_BYTES", 2048)


@pytest.fixture
def fake_cuda(monkeypatch):
    return install_fake_cuda(monkeypatch)


@pytest.fixture(scope="session")
def large_photo_directory(tmp_path_factory):
    """JPEGs large enough to be tiled, in every chroma subsampling, plus the edge case files."""
    files = [
        encode_image(create_image(210 + 9 * n, 199 + 23 * n, n), quality=92, subsampling=n % 3)
        for n in range(9)
    ]
    files.append(encode_image(create_image(230, 250).convert("L"), quality=92))
    return write_image_folder(tmp_path_factory.mktemp("large"), [*files, *create_edge_case_files().values()])
