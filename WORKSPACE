workspace(name = "tf_hooks")
