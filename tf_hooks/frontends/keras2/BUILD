load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "keras2",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/common",
        "//tf_hooks/core/api",
        "//tf_hooks/core/data",
        "//tf_hooks/core/runtime",
        "//tf_hooks/core/step",
        "//tf_hooks/frontends:package",
        "//tf_hooks/frontends/keras_base",
    ],
)
