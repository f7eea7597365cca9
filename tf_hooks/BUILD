load("@rules_python//python:defs.bzl", "py_library")

FOLDERS = [
    "checkpoints",
    "cli",
    "cluster",
    "common",
    "core/api",
    "core/data",
    "core/loop",
    "core/resume",
    "core/runtime",
    "core/state",
    "core/step",
    "core/workers",
    "dumps",
    "evaluation",
    "frontends",
    "frontends/any_keras",
    "frontends/custom_loop",
    "frontends/keras2",
    "frontends/keras3",
    "frontends/keras_base",
    "frontends/plain",
    "health",
    "jobs",
    "monitoring",
    "numerics",
    "stopping",
    "testing",
    "warm_starting",
    "watching",
]

# The names in __init__.py are imported on first use, so it depends on no folder.
py_library(
    name = "package",
    srcs = [
        "__init__.py",
        "__main__.py",
    ],
    data = ["py.typed"],
    visibility = ["//:__subpackages__"],
)

py_library(
    name = "api",
    visibility = ["//:__pkg__"],
    deps = ["//tf_hooks/" + folder for folder in FOLDERS],
)

filegroup(
    name = "build_files",
    srcs = ["//tf_hooks/%s:BUILD" % folder for folder in FOLDERS],
    visibility = ["//tests:__pkg__"],
)
