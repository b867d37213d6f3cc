"""Fast, shallow change detection. `worker_snapshot.py` has the exhaustive check."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch


class NamespaceChangeDetector:
    """Detects a change to any of `namespaces`, such as `vars(module)`, in a few microseconds.

    With `check_contents`, it also detects mutation of the lists, dicts and arrays that they contain.
    """

    def __init__(self, namespaces: Iterable[Mapping[Any, Any]], check_contents: bool = False) -> None:
        self._namespaces = list(namespaces)
        self._saved_namespaces = [dict(namespace) for namespace in self._namespaces]
        self._saved_arrays = []
        for namespace in self._saved_namespaces if check_contents else ():
            for name, value in namespace.items():
                if type(value) in (list, dict):
                    namespace[name] = value.copy()
                for item in value if type(value) in (list, tuple) else [value]:
                    if isinstance(item, torch.Tensor | np.ndarray):
                        self._saved_arrays.append((item, item.tolist()))

    def has_changed(self) -> bool:
        try:
            if self._namespaces != self._saved_namespaces:
                return True
        except (ValueError, RuntimeError):  # an array was replaced, so `!=` has no truth value
            return True
        return bool(self._saved_arrays) and any(
            array.tolist() != saved_values for array, saved_values in self._saved_arrays
        )


class NameChangeDetector:
    """Tracks only the names that match `pattern`, where NamespaceChangeDetector is too slow."""

    def __init__(self, namespaces: Iterable[Mapping[str, Any]], pattern: re.Pattern[str]) -> None:
        names_by_namespace = [
            (namespace, list(filter(pattern.fullmatch, namespace))) for namespace in namespaces
        ]
        self._namespaces = [namespace for namespace, matching_names in names_by_namespace if matching_names]
        self._getters = [
            operator.itemgetter(*matching_names) for _, matching_names in names_by_namespace if matching_names
        ]
        self._saved_values = self._get_values()

    def has_changed(self) -> bool:
        try:
            return self._get_values() != self._saved_values
        except KeyError:
            return True

    def _get_values(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._namespaces))
