"""One run, whatever the framework. It knows TensorFlow and no Keras."""
