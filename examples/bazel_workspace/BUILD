load("@rules_python//python:defs.bzl", "py_library")
load("@tf_hooks//:defs.bzl", "strategy_py_test")

py_library(
    name = "peak_loss",
    srcs = ["peak_loss.py"],
    imports = ["."],
    deps = ["@tf_hooks"],
)

# Makes :peak_loss_test_default, :peak_loss_test_one_device and :peak_loss_test_mirrored.
strategy_py_test(
    name = "peak_loss_test",
    srcs = ["peak_loss_test.py"],
    # A `select` works here too.
    deps = [":peak_loss"] + select({"//conditions:default": []}),
)
