"""Runs epochs over generated photos with the decode cache enabled."""

from torchvision import transforms as T

from tests.helpers.oracle import assert_same_run, run_epochs

IMAGE_COUNT, HEIGHT, WIDTH = 6, 120, 160
TRAINING_TRANSFORM = T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()])


def run_cached_epochs(dataset, epoch_count=4, batch_size=3, cache_bytes=None, **keywords):
    """Asserts that the epochs match torch's, and returns fastload's report as a dict."""
    loaders = []

    def script(Loader):
        loaders.append(Loader(dataset, batch_size, True, **keywords))
        return run_epochs(loaders[-1], epoch_count)

    assert_same_run(script, decode_cache_bytes=cache_bytes)
    return loaders[0].report().to_dict()
