"""Training and fine-tuning. Importing this registers every class that a `.keras` file may name."""

from keras_notes.training import recipe  # noqa: F401
