load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "common",
    srcs = glob(["**/*.py"]),
    deps = ["//tf_hooks:package"],
)
