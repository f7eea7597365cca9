"""No Java is built here. Bazel calls these two functions at the end of every WORKSPACE."""

def _python_stand_in(repository):
    stand_ins = repository.path(Label("//java:BUILD")).realpath.dirname.dirname.dirname
    repository.symlink(stand_ins.get_child("rules_python", "python"), "python")

python_stand_in = repository_rule(_python_stand_in, local = True)

def rules_java_dependencies():
    """Gives @tf_hooks the stand-in for rules_python, also in a workspace whose .bazelrc does not override that.

    Of two declarations of a repository, Bazel takes the files from the first and the `repo_mapping` from both.
    """
    if native.existing_rule("tf_hooks"):
        python_stand_in(name = "tf_hooks_python_stand_in")
        python_stand_in(name = "tf_hooks", repo_mapping = {"@rules_python": "@tf_hooks_python_stand_in"})

def rules_java_toolchains():
    pass
