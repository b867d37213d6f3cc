import pytest

from fastload.device import transfer_thread
from fastload.workers import processes
from tests.helpers.fake_clock import LONG_TIMEOUT_SECONDS


@pytest.fixture
def long_shutdown_timeouts(monkeypatch):
    """Lengthens shutdown timeouts, so that a slow worker or thread is not treated as hung."""
    monkeypatch.setattr(processes, "_EXIT_GRACE_SECONDS", LONG_TIMEOUT_SECONDS)
    monkeypatch.setattr(processes, "_SIGNAL_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
    monkeypatch.setattr(transfer_thread, "_JOIN_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
