"""With TF_HOOKS_TEST_PART=7/4, only every fourth test runs, counting from the seventh."""

import os


def pytest_collection_modifyitems(items):
    first, parts = map(int, os.environ.get("TF_HOOKS_TEST_PART", "0/1").split("/"))
    items[:] = items[first % parts :: parts]
