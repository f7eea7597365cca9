exports_files(["repositories.bzl"])
