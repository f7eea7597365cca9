"""Hooks that show how a run is going."""
