"""Tracing a step, running it, checking it and looking inside it."""
