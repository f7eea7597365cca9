"""Files on any store: retries, locks and event files. Importing this loads no TensorFlow."""
