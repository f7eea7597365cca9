"""Ratios of tf_hooks to bare Keras and to its peers. `make bench` runs them all."""
