"""The public import path of the exceptions and warnings."""

from keras_notes.core.errors import *  # noqa: F403
