load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "numerics",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/cluster",
        "//tf_hooks/common",
        "//tf_hooks/core/api",
        "//tf_hooks/dumps",
        "//tf_hooks/frontends",
        "//tf_hooks/frontends/keras_base",
        "//tf_hooks/health",
    ],
)
