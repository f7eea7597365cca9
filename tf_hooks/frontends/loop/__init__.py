"""Loops that users write themselves."""
