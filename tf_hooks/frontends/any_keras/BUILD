load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "any_keras",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/common",
        "//tf_hooks/core/api",
        "//tf_hooks/core/data",
        "//tf_hooks/core/loop",
        "//tf_hooks/core/resume",
        "//tf_hooks/core/runtime",
        "//tf_hooks/core/state",
        "//tf_hooks/core/step",
        "//tf_hooks/core/workers",
        "//tf_hooks/frontends:package",
        "//tf_hooks/frontends/keras2",
        "//tf_hooks/frontends/keras3",
        "//tf_hooks/frontends/keras_base",
        "//tf_hooks/frontends/plain",
    ],
)
