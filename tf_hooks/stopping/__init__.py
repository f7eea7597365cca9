"""Hooks that end a run, or hold it back."""
