"""Traces the step with what hooks ask of it, and runs it on one batch or on a stretch."""
