"""Estimation of beats, metre and key from notes timed in seconds."""
