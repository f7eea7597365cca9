"""The private parts of TensorFlow that we rely on."""
