package(default_visibility = ["//tf_hooks:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "api",
    srcs = glob(["**/*.py"]),
    deps = [
        "//tf_hooks/cluster",
        "//tf_hooks/common",
        "//tf_hooks/core:package",
    ],
)
