load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "runtime",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/core:package",
        "//tf_hooks/common",
        "//tf_hooks/core/api",
    ],
)
