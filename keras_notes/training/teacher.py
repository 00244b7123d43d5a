"""Knowledge distillation of onset probabilities, from a model with look-ahead to a low-latency one."""

from collections.abc import Callable

from keras import ops

from keras_notes import zoo
from keras_notes.core.errors import ModelError
from keras_notes.layers.base import Tensor
from keras_notes.layers.decision import detect_peaks
from keras_notes.models import Transcriber


def load_onset_teacher(name: str, student: Transcriber) -> Callable[[Tensor], Tensor]:
    """Return a function from an audio batch to the onset probabilities of model `name`, at `student`'s delay."""
    teacher = zoo.load(name)
    are_compatible = "peak_picking" in teacher.config.rules and "peak_picking" not in student.config.rules
    if not are_compatible or student.config.family != "chords" or teacher.delay_frames <= student.delay_frames:
        raise ModelError(
            f"expected a teacher like piano_large and a student like piano, but got {name} and {student.name}"
        )

    def predict_onsets(audio: Tensor) -> Tensor:
        is_peak, probability = detect_peaks(ops.stop_gradient(teacher(audio, training=True)["onset"]))
        return ops.where(is_peak, probability, 0.0)[:, teacher.delay_frames - student.delay_frames :]

    return predict_onsets
