"""Evaluating and exporting during a run."""
