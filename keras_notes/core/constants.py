"""The constants that all models share."""

SAMPLE_RATE = 16000
HOP = 320  # samples between frames, in the models and in contour labels
FRAME_RATE = SAMPLE_RATE / HOP
LOWEST_PITCH = 21  # A0
KEY_COUNT = 88
HIGHEST_PITCH = LOWEST_PITCH + KEY_COUNT - 1
BINS_PER_KEY = 3
EIGHT_NOTES = (60, 62, 64, 65, 67, 69, 71, 72)  # for the LSTMP paper's experiment, which lists no pitches
DEFAULT_SENSITIVITY = 0.5
