"""Random composition and expressive performance of note sequences."""
