load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "jobs",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/checkpoints",
        "//tf_hooks/cluster",
        "//tf_hooks/common",
        "//tf_hooks/core/api",
        "//tf_hooks/core/loop",
        "//tf_hooks/core/runtime",
        "//tf_hooks/core/state",
        "//tf_hooks/evaluation",
        "//tf_hooks/frontends",
        "//tf_hooks/frontends/any_keras",
        "//tf_hooks/frontends/custom_loop",
        "//tf_hooks/frontends/keras3",
        "//tf_hooks/frontends/keras_base",
        "//tf_hooks/monitoring",
        "//tf_hooks/numerics",
        "//tf_hooks/stopping",
        "//tf_hooks/watching",
    ],
)
