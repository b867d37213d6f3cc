import pytest

from tests.cache.cached_epochs import HEIGHT, IMAGE_COUNT, WIDTH
from tests.helpers.sample_data import create_image, encode_image, write_image_folder


@pytest.fixture
def image_directory(tmp_path):
    return write_image_folder(
        tmp_path / "photos",
        [encode_image(create_image(HEIGHT, WIDTH, n), subsampling=n % 3) for n in range(IMAGE_COUNT)],
    )
