package(default_visibility = ["//tf_hooks:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "package",
    srcs = ["__init__.py"],
)
