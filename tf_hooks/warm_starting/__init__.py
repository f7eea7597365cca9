"""Loading weights from other runs and other formats."""
