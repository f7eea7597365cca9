load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//visibility:public"])

# The whole library. Other workspaces depend on it as "@tf_hooks".
py_library(
    name = "tf_hooks",
    imports = ["."],
    deps = ["//tf_hooks:package"],
)

filegroup(
    name = "documents",
    srcs = glob([
        "*.md",
        "docs/*",
        "examples/*.py",
        "*.bzl",
        "*.bazel",
    ]),
)
