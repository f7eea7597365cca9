load("@rules_python//python:defs.bzl", "py_library")

# `make lint` checks which folder may import which.
py_library(
    name = "package",
    srcs = glob(["**/*.py"]),
    data = glob(["**/*.html"]) + [
        "__init__.pyi",
        "py.typed",
    ],
    visibility = ["//:__pkg__"],
)
