"""The tf-hooks command."""
