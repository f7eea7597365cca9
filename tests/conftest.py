"""Chooses among the tests. With TF_HOOKS_TEST_PART=7/4, only every fourth runs, counting from the seventh."""

import gc
import os


def pytest_collection_modifyitems(items):
    if not (os.environ.get("TF_HOOKS_TEST_LONG") or os.environ.get("TF_HOOKS_TEST_ALL")):
        by_family = {}
        for item in items:
            by_family.setdefault(getattr(item.function, "family", item), item)
        items[:] = by_family.values()
    first, parts = map(int, os.environ.get("TF_HOOKS_TEST_PART", "0/1").split("/"))
    items[:] = items[first % parts :: parts]


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection goes through all of TensorFlow's modules.
    gc.set_threshold(50_000)
