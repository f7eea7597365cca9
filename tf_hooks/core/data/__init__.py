"""What the training data is, and the position in it."""
