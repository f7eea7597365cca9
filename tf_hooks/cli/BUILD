load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "cli",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/checkpoints",
        "//tf_hooks/cluster",
        "//tf_hooks/common",
        "//tf_hooks/dumps",
        "//tf_hooks/health",
        "//tf_hooks/numerics",
        "//tf_hooks/warm_starting",
        "//tf_hooks/watching",
    ],
)
