load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "data",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/common",
        "//tf_hooks/core:package",
        "//tf_hooks/core/api",
        "//tf_hooks/core/runtime",
        "//tf_hooks/core/state",
    ],
)
