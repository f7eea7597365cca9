"""What Keras 3 and tf_keras have in common, below the parts that differ."""
