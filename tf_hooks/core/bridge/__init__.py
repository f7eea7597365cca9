"""Everything that touches a private part of Keras or TensorFlow."""
