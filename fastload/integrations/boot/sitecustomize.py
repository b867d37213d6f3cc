"""`fastload run` and `bench --script` put this directory on PYTHONPATH, so Python imports this at startup.

It defers fastload until the script imports torch, since the script may first set OMP_NUM_THREADS or similar.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any


class _TorchImportHook:
    def __init__(self) -> None:
        self._pending_imports: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "fastload") or name in self._pending_imports:
            return None
        self._pending_imports.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._pending_imports.discard(name)
        if spec is not None and spec.loader is not None:
            exec_module = spec.loader.exec_module

            def exec_and_activate(module: Any) -> None:
                self._pending_imports.add(name)
                exec_module(module)
                self._pending_imports.discard(name)
                if not self._pending_imports:  # torch and fastload may each be importing the other
                    self._activate_fastload()

            spec.loader.exec_module = exec_and_activate
        return spec

    def _activate_fastload(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            if importlib.util.find_spec("fastload"):  # a subprocess may use another interpreter
                if benchmark_settings := os.environ.get("FASTLOAD_BENCH"):
                    importlib.import_module("fastload.integrations.benchmark_hook").install_benchmark_hook(
                        **json.loads(benchmark_settings)
                    )
                elif "FASTLOAD_RUN" in os.environ:
                    run_hook = importlib.import_module("fastload.integrations.run_hook")
                    run_hook.install_run_hook(json.loads(os.environ["FASTLOAD_RUN"]))


def _install_import_hook() -> None:
    boot_directory = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != boot_directory]
    if "FASTLOAD_RUN" in os.environ or "FASTLOAD_BENCH" in os.environ:
        sys.meta_path.insert(0, _TorchImportHook())
    shadowed_spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if shadowed_spec is not None and shadowed_spec.loader is not None:
        shadowed_spec.loader.exec_module(importlib.util.module_from_spec(shadowed_spec))


if __name__ == "sitecustomize":
    _install_import_hook()
