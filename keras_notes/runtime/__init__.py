"""Running graphs without TensorFlow, and decoding their frames into notes."""
