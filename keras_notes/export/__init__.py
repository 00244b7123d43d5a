"""Export of Keras models as streaming graphs."""
