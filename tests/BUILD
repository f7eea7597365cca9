load("@rules_python//python:defs.bzl", "py_library", "py_test")

py_library(
    name = "helpers",
    testonly = True,
    srcs = glob(
        ["**/*.py"],
        exclude = [
            "**/*_test.py",
            "data/**",
        ],
    ),
    data = glob(["data/**"]) + ["//:documents"],
    imports = [".."],
    deps = ["//:tf_hooks"],
)

# One target per file, such as //tests:health/health_test.
[
    py_test(
        name = file.removesuffix(".py"),
        size = "large",
        srcs = [file],
        legacy_create_init = False,
        deps = [":helpers"],
    )
    for file in glob(["**/*_test.py"])
]
