load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//:__subpackages__"])

exports_files(["BUILD"])

py_library(
    name = "package",
    srcs = ["__init__.py"],
)

py_library(
    name = "frontends",
    srcs = glob(
        ["*.py"],
        exclude = ["__init__.py"],
    ),
    deps = [
        ":package",
        "//tf_hooks/cluster",
        "//tf_hooks/core/api",
        "//tf_hooks/core/step",
        "//tf_hooks/frontends/any_keras",
        "//tf_hooks/frontends/custom_loop",
        "//tf_hooks/frontends/keras_base",
    ],
)
