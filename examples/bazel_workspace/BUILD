py_library(
    name = "peak_loss",
    srcs = ["peak_loss.py"],
    deps = ["@tf_hooks"],
)

py_test(
    name = "peak_loss_test",
    srcs = ["peak_loss_test.py"],
    legacy_create_init = False,
    shard_count = 2,
    deps = [
        ":peak_loss",
        "@tf_hooks",
    ],
)
