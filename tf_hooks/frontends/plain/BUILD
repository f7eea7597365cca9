load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "plain",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/core/api",
        "//tf_hooks/core/data",
        "//tf_hooks/core/loop",
        "//tf_hooks/core/runtime",
        "//tf_hooks/core/state",
        "//tf_hooks/core/step",
        "//tf_hooks/frontends:package",
    ],
)
