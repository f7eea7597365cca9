py_library(
    name = "helpers",
    testonly = True,
    srcs = [
        "checkpoints/parts.py",
        "failing_store.py",
        "helpers.py",
        "numerics/parts.py",
        "parity/harness.py",
        "warm_starting/parts.py",
    ] + glob(["**/__init__.py"]),
    data = glob(["data/**"]),
    deps = ["//:tf_hooks"],
)

# One target per file, such as //tests:frontends/fit_test.
[
    py_test(
        name = path[:-len(".py")],
        size = "large",
        srcs = [path],
        data = [
            "//:documents",
            "//tf_hooks:build_files",
        ],
        legacy_create_init = False,
        deps = [":helpers"],
    )
    for path in glob(["**/*_test.py"])
]
