"""Catching, explaining and replaying numeric faults."""
