"""Rules for the tests of projects that use tf_hooks."""

load("@rules_python//python:defs.bzl", "py_test")

_ON_CPUS = ["default", "one_device", "mirrored"]
_ON_GPUS = ["one_gpu", "mirrored_cpu_gpu", "mirrored_two_gpus"]

def strategy_py_test(name, srcs, strategies = _ON_CPUS, main = None, deps = [], env = {}, tags = [], **kwargs):
    """Makes a test `<name>_<strategy>` for each strategy, and a suite `<name>` of them all.

    Each runs the cases that `tf_hooks.testing.combinations` gives for its strategy, and skips those of the others.

    Args:
        name: That of the suite.
        srcs: The test's files.
        strategies: Names from `tf_hooks.testing.STRATEGIES`. Those that need a GPU get the tag "requires-gpu".
        main: The file to run; by default `<name>.py`.
        deps: What the test needs beside tf_hooks.
        env: More environment variables.
        tags: More tags.
        **kwargs: Further arguments of `py_test`.
    """
    known = _ON_CPUS + _ON_GPUS
    if not strategies or [one for one in strategies if one not in known]:
        fail("strategies must list some of %s. Received: %r." % (known, strategies))

    # An alias, so that `deps` may name the library too, and may be a `select`, which a macro cannot look into.
    library = "%s_tf_hooks" % name
    native.alias(name = library, actual = Label("//:tf_hooks"), visibility = ["//visibility:private"])
    for strategy in strategies:
        py_test(
            name = "%s_%s" % (name, strategy),
            srcs = srcs,
            main = main or name + ".py",
            deps = [":" + library] + deps,
            env = dict(env, TF_HOOKS_STRATEGY = strategy),
            tags = tags + (["requires-gpu"] if strategy in _ON_GPUS else []),
            # Otherwise Bazel adds an empty __init__.py that hides the package.
            **dict({"legacy_create_init": False}, **kwargs)
        )
    native.test_suite(
        name = name,
        tests = ["%s_%s" % (name, strategy) for strategy in strategies],
        tags = ["manual"] if "manual" in tags else [],
    )
