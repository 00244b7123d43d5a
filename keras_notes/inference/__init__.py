"""Transcription of files and live audio, and the devices for live input and output."""
