"""Finds the tensor that belongs to each variable. Start at `matcher`."""
