"""Tests the at-fork hook and `ProcessLocal`."""

import ast
import multiprocessing
import os
import sys
import threading
import weakref
from pathlib import Path

import pytest

from fastload.system import process_state

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")


def call_in_child(function):
    """Returns the result of `function()` in a forked child process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()), daemon=True)
    process.start()
    assert receiver.poll(60), "the child process sent no result"
    result = receiver.recv()
    process.join()
    return result


def is_fork_lock_free():
    results = []

    def acquire_and_release():
        results.append(process_state.FORK_LOCK.acquire(blocking=False))
        if results[0]:
            process_state.FORK_LOCK.release()

    thread = threading.Thread(target=acquire_and_release)
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def isolated_handlers(monkeypatch):
    for name in ("_before_fork_handlers", "_child_handlers"):
        monkeypatch.setattr(process_state, name, list(getattr(process_state, name)))


def test_no_other_module_registers_an_at_fork_hook():
    module_path = Path(process_state.__file__)
    package_directory = Path(sys.modules["fastload"].__file__).parent
    callers = [
        path
        for path in package_directory.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if "register_at_fork" in (getattr(node, "attr", None), getattr(node, "name", None))
    ]
    assert callers == [module_path]


@requires_fork
def test_handlers_run_in_the_order_of_register_at_fork(isolated_handlers):
    calls = []
    for number in (1, 2):
        process_state.register_before_fork(lambda number=number: calls.append(f"before {number}"))
        process_state.register_after_fork(lambda number=number: calls.append(f"child {number}"))
    assert call_in_child(lambda: calls) == ["before 2", "before 1", "child 1", "child 2"]
    assert calls == ["before 2", "before 1"]


@requires_fork
def test_a_failing_handler_does_not_skip_the_others(isolated_handlers, monkeypatch):
    calls, error_types = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: error_types.append(unraisable.exc_type))
    process_state.register_before_fork(lambda: calls.append("before"))
    process_state.register_before_fork(lambda: 1 / 0)
    process_state.register_after_fork(lambda: 1 / 0)
    process_state.register_after_fork(lambda: calls.append("child"))
    assert call_in_child(lambda: (calls, error_types)) == (["before", "child"], [ZeroDivisionError] * 2)


@requires_fork
def test_fork_waits_for_the_lock_and_releases_it_in_both_processes(isolated_handlers):
    is_locked, is_forking, updates = threading.Event(), threading.Event(), []

    def update_under_lock():
        with process_state.FORK_LOCK:
            is_locked.set()
            is_forking.wait(60)
            updates.append("complete")

    process_state.register_before_fork(is_forking.set)
    thread = threading.Thread(target=update_under_lock)
    thread.start()
    assert is_locked.wait(60)
    assert call_in_child(lambda: (updates, is_fork_lock_free())) == (["complete"], True)
    thread.join()
    assert is_fork_lock_free()


@requires_fork
def test_child_gets_a_new_value_and_keeps_the_inherited_one_alive():
    local = process_state.ProcessLocal(set)
    local.get().add("parent")
    reference = weakref.ref(local.get())
    assert call_in_child(lambda: (local.get(), reference())) == (set(), {"parent"})
    assert local.get() == {"parent"}
