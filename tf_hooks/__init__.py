"""Estimator's hooks for Keras: roles, exact stops, safe checkpoints, warm starts and numeric checks."""

import lazy_loader

__version__ = "0.3.0"

# The names are listed in __init__.pyi. Each is imported on first use, so asking for a role imports no TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("testing")
