"""The Keras layers of the zoo's models, for use in custom models."""

from keras_notes.layers.decision import GreedyDecision, LeadDecision, PeakDecision, ThresholdDecision
from keras_notes.layers.fourier import Decibels, MelBands, PowerSpectrum
from keras_notes.layers.frequency import KeyFrequency
from keras_notes.layers.fusion import Fusion
from keras_notes.layers.harmonic import HarmonicTrunk, LookAheadTrunk
from keras_notes.layers.lstmp import LSTMP, KeyLSTMP, LSTMPCell
from keras_notes.layers.melody import LeadFollower
from keras_notes.layers.rhythm import DilatedBlocks, RhythmDecision, RhythmFeatures
from keras_notes.layers.spectral import Delay, Dynamics, LogSpectrum, RelativeLevel
from keras_notes.layers.tracking import MelodyTracking
from keras_notes.layers.tuning import Retune

__all__ = [
    "LSTMP",
    "Decibels",
    "Delay",
    "DilatedBlocks",
    "Dynamics",
    "Fusion",
    "GreedyDecision",
    "HarmonicTrunk",
    "KeyFrequency",
    "KeyLSTMP",
    "LSTMPCell",
    "LeadDecision",
    "LeadFollower",
    "LogSpectrum",
    "LookAheadTrunk",
    "MelBands",
    "MelodyTracking",
    "PeakDecision",
    "PowerSpectrum",
    "RelativeLevel",
    "Retune",
    "RhythmDecision",
    "RhythmFeatures",
    "ThresholdDecision",
]
