"""Roles, strategies and local clusters."""
