load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "warm_starting",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/checkpoints",
        "//tf_hooks/common",
        "//tf_hooks/core/api",
        "//tf_hooks/core/data",
        "//tf_hooks/core/runtime",
        "//tf_hooks/core/state",
        "//tf_hooks/frontends",
        "//tf_hooks/frontends/any_keras",
        "//tf_hooks/frontends/keras2",
        "//tf_hooks/frontends/keras3",
        "//tf_hooks/frontends/keras_base",
    ],
)
