"""One reader per format of weights."""
