"""No Java is built here. Bazel calls these functions for every workspace, so one of them brings in rules_python."""

def _rules_python(repository):
    repository.file("python/BUILD")
    repository.file("python/defs.bzl", "".join([
        "%s = native.%s\n" % (rule, rule)
        for rule in ("py_binary", "py_library", "py_test")
    ]))

# Its rules are those that Bazel 7 has built in.
_native_rules_python = repository_rule(_rules_python)

def rules_java_dependencies():
    _native_rules_python(name = "rules_python")

def rules_java_toolchains():
    pass
