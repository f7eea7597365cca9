"""Argument checks, logging and files, for every other folder."""
