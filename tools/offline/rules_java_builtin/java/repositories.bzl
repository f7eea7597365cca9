"""No Java is built here. Bazel calls these two functions at the end of every WORKSPACE."""

def rules_java_dependencies():
    pass

def rules_java_toolchains():
    pass
