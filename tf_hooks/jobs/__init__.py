"""Whole jobs, put together from hooks."""
