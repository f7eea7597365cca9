"""The insides of tf_keras, which is Keras 2. Nothing here imports it: the user's model has done so."""
