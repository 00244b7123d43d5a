"""Synthesis of training audio in numpy: composition, instruments, effects, noise and the pack of source material."""
