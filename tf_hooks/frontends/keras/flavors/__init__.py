"""What differs between Keras 3 and tf_keras, and the private parts of both."""
