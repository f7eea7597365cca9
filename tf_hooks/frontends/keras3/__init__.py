"""Keras 3's `fit`, `evaluate` and `predict`. Keras' private parts are used only here."""
