"""Tensor dumps under a byte budget."""
