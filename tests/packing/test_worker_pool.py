"""Workers never use inherited descriptors, and the main process reads the samples that they cannot."""

import contextlib
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import threading
import zipfile

import h5py
import pytest

from fastload import PackedDataset, pack

SAMPLE_COUNT = 40
ROWS = [b"%07d\n" % index for index in range(SAMPLE_COUNT)]


def pack_with_reader(read, tmp_path, **options):
    """Packs a dataset that references `read` only through a closure, which attribute traversal misses."""

    class ClosureDataset:
        def __len__(self):
            return SAMPLE_COUNT

        def __getitem__(self, index):
            return read(index)

    pack(ClosureDataset(), tmp_path / "pack", workers=2, **options)
    return list(PackedDataset(tmp_path / "pack"))


def create_seeking_reader(path, stack):
    path.write_bytes(b"".join(ROWS))
    stack.callback(os.close, fd := os.open(path, os.O_RDWR))
    return lambda index: (os.lseek(fd, 8 * index, os.SEEK_SET), os.read(fd, 8))[1]


def create_line_reader(path, stack):
    path.write_bytes(b"".join(ROWS))
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    return lambda index: file.readline() or ROWS[index]


def create_zip_reader(path, stack):
    with zipfile.ZipFile(path, "w") as archive:
        for index, row in enumerate(ROWS):
            archive.writestr(str(index), row * 1000)
    archive = stack.enter_context(zipfile.ZipFile(path))
    return lambda index: archive.read(str(index))[:8]


def create_hdf5_reader(path, stack):
    with h5py.File(path, "w") as file:
        file["rows"] = ROWS
    file = stack.enter_context(h5py.File(stack.enter_context(open(path, "rb"))))  # noqa: SIM115
    return lambda index: file["rows"][index]


def create_sqlite_reader(path, stack):
    database = stack.enter_context(contextlib.closing(sqlite3.connect(path)))
    with database:
        database.execute("create table rows (data)")
        database.executemany("insert into rows values (?)", zip(ROWS))
    return lambda index: database.execute("select data from rows where rowid = ?", [index + 1]).fetchone()[0]


def create_pipe_reader(path, stack):
    echo = stack.enter_context(subprocess.Popen("cat", 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    return lambda index: (echo.stdin.write(ROWS[index]), echo.stdout.readline())[1]


def create_socket_reader(path, stack):
    receiver, sender = map(stack.enter_context, socket.socketpair())
    sender.sendall(b"".join([*ROWS, ROWS[0]]))
    return lambda index: receiver.recv(8, socket.MSG_WAITALL)


@pytest.mark.parametrize(
    "create_reader",
    [
        create_seeking_reader,
        create_line_reader,
        create_zip_reader,
        create_hdf5_reader,
        create_sqlite_reader,
        create_pipe_reader,
        create_socket_reader,
    ],
)
def test_handle_in_a_closure_gives_correct_samples(tmp_path, create_reader):
    with contextlib.ExitStack() as stack:
        assert pack_with_reader(create_reader(tmp_path / "rows", stack), tmp_path) == ROWS
    assert not [child for child in multiprocessing.active_children() if child.name == "fastload-pack"]


@pytest.mark.filterwarnings("ignore:The dataset consumes")
def test_workers_run_until_one_uses_an_inherited_file(tmp_path):
    with contextlib.ExitStack() as stack:
        read = create_seeking_reader(tmp_path / "rows", stack)
        samples = pack_with_reader(
            lambda index: (read(index) if index >= 30 else ROWS[index], os.getpid()), tmp_path
        )
    rows, pids = zip(*samples, strict=True)
    assert list(rows) == ROWS
    assert len(set(pids[:20]) - {os.getpid()}) == 2 and set(pids[30:]) == {os.getpid()}


def test_a_sample_that_fails_only_in_a_fork_is_not_skipped(tmp_path):
    main_thread_id = threading.get_native_id()
    assert pack_with_reader(
        lambda index: {main_thread_id: index}[threading.get_native_id()], tmp_path, skip_bad=True
    ) == [*range(SAMPLE_COUNT)]


def test_worker_exit_raises(tmp_path):
    with pytest.raises(RuntimeError, match="exit code 3"):
        pack_with_reader(lambda index: os._exit(3) if index == 20 else index, tmp_path, skip_bad=True)
    assert not os.listdir(tmp_path)
