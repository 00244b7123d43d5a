"""A Keras model zoo that transcribes audio to notes. Imports are lazy, so inference never loads TensorFlow."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from keras_notes.core.errors import translate_import_errors

if TYPE_CHECKING:
    from keras_notes import data as data
    from keras_notes import errors as errors
    from keras_notes import layers as layers
    from keras_notes import losses as losses
    from keras_notes import metrics as metrics
    from keras_notes import zoo as zoo
    from keras_notes.core.beats import BeatEvent as BeatEvent
    from keras_notes.core.beats import BeatGrid as BeatGrid
    from keras_notes.core.chords import ChordSymbol as ChordSymbol
    from keras_notes.core.contour import Contour as Contour
    from keras_notes.core.errors import KerasNotesError as KerasNotesError
    from keras_notes.core.notes import Note as Note
    from keras_notes.core.notes import Notes as Notes
    from keras_notes.core.pedals import Pedal as Pedal
    from keras_notes.evaluation.evaluator import evaluate as evaluate
    from keras_notes.export.onnx_graph import export_onnx as export_onnx
    from keras_notes.export.tflite import export_litert as export_litert
    from keras_notes.following.comparison import Comparison as Comparison
    from keras_notes.following.comparison import compare as compare
    from keras_notes.following.follower import Follower as Follower
    from keras_notes.following.follower import Position as Position
    from keras_notes.inference.probabilities import Probabilities as Probabilities
    from keras_notes.inference.probabilities import probabilities as probabilities
    from keras_notes.inference.rhythm import Rhythm as Rhythm
    from keras_notes.inference.rhythm import detect_rhythm as detect_rhythm
    from keras_notes.inference.stream import Stream as Stream
    from keras_notes.inference.transcription import transcribe as transcribe
    from keras_notes.losses import decode_ctc as decode_ctc
    from keras_notes.runtime.decoding import Event as Event
    from keras_notes.training.callbacks import KeepBest as KeepBest
    from keras_notes.training.callbacks import NoteScores as NoteScores
    from keras_notes.training.finetune import finetune as finetune
    from keras_notes.training.recipe import Recipe as Recipe

__version__ = "0.4.0"

# Otherwise ONNX Runtime stores a device id on import, and sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_SUBMODULES = ("data", "errors", "layers", "losses", "metrics", "zoo")
_EXPORTS_BY_MODULE = {
    "core.beats": ["BeatEvent", "BeatGrid"],
    "core.chords": ["ChordSymbol"],
    "core.contour": ["Contour"],
    "core.errors": ["KerasNotesError"],
    "core.notes": ["Note", "Notes"],
    "core.pedals": ["Pedal"],
    "evaluation.evaluator": ["evaluate"],
    "export.onnx_graph": ["export_onnx"],
    "export.tflite": ["export_litert"],
    "following.comparison": ["Comparison", "compare"],
    "following.follower": ["Follower", "Position"],
    "inference.probabilities": ["Probabilities", "probabilities"],
    "inference.rhythm": ["Rhythm", "detect_rhythm"],
    "inference.stream": ["Stream"],
    "inference.transcription": ["transcribe"],
    "losses": ["decode_ctc"],
    "runtime.decoding": ["Event"],
    "training.callbacks": ["KeepBest", "NoteScores"],
    "training.finetune": ["finetune"],
    "training.recipe": ["Recipe"],
}
_MODULE_BY_EXPORT = {name: module for module, names in _EXPORTS_BY_MODULE.items() for name in names}
__all__ = [*_SUBMODULES, *_MODULE_BY_EXPORT]


@translate_import_errors()
def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _MODULE_BY_EXPORT:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})


if "keras" in sys.modules:  # the import is then cheap, and registers the classes for `keras.saving.load_model`
    import_module(f"{__name__}.training")
