"""Argument checks, the log, names and threads, for every other folder."""
