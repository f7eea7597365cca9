"""`fit`, `evaluate` and `predict`, and Keras' objects as the subject of a run, for either Keras."""
