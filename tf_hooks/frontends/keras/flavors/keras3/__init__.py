"""The insides of Keras 3."""
