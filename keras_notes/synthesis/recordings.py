"""Read real recordings and their labels for the pack."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from keras_notes import audio
from keras_notes.core.annotations import Annotations
from keras_notes.core.constants import FRAME_RATE, SAMPLE_RATE
from keras_notes.core.contour import Contour, FrameContour, count_frames
from keras_notes.core.errors import AudioError, LabelError
from keras_notes.core.note_array import NoteArray
from keras_notes.formats.labels import read_labelled_directory
from keras_notes.formats.rhythm_tables import read_rhythm_annotations
from keras_notes.inference.transcription import transcribe
from keras_notes.synthesis.pack import Recording

PEAK_AMPLITUDE = 24000  # for int16 samples, with headroom for the codec's overshoot
MAX_OVERLAP_SECONDS = 0.05  # between consecutive notes of a monophonic recording
MAX_DEVIATION_SEMITONES = 5  # between the estimated contour and a note's pitch
NOTE_MARGIN_SECONDS = 0.15  # before and after a note, in which frames may be voiced


def read_karaoke(path: Path) -> Recording:
    """Read `SINGER_*.ext` (left channel: accompaniment, right: voice) and its `.f0.csv` contour."""
    tracks, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    if sample_rate != SAMPLE_RATE or tracks.shape[1] != 2:
        raise AudioError(f"{path}: expected 2 channels at {SAMPLE_RATE} Hz, got {tracks.shape[1]} at {sample_rate} Hz")
    contour = FrameContour(Contour.load(path.with_suffix(".f0.csv")).to_frames(count_frames(len(tracks))))
    return Recording(path.stem.split("_")[0], _to_int16(tracks), Annotations(contour=contour))


def read_recordings(directory: Path) -> Iterator[Recording]:
    """Yield the labelled recordings in `directory`, estimating the contour of monophonic ones that lack it."""
    for path, labels in read_labelled_directory(directory).items():
        notes = labels.timed_notes
        if notes is None and labels.contour is None:
            raise LabelError(f"{path}: training requires note times or a contour, but its labels have neither")
        samples = audio.read_samples(path, SAMPLE_RATE)
        pitches = None if labels.contour is None else labels.contour.to_frames(count_frames(len(samples)))
        if pitches is None and notes is not None and np.all(notes.offset[:-1] < notes.onset[1:] + MAX_OVERLAP_SECONDS):
            # A model trained on note pitches alone would lose the glides and vibrato within notes.
            pitches = _estimate_contour(samples, notes)
            notes = _reestimate_pitches(notes, pitches) if notes.has_fractional_pitches else notes
        contour = None if pitches is None else FrameContour(pitches)
        annotations = Annotations(notes, contour, beats=read_rhythm_annotations(path).beats)
        yield Recording(path.stem, _to_int16(samples[:, None]), annotations)


def _estimate_contour(samples: np.ndarray, notes: NoteArray) -> np.ndarray:
    """Estimate the contour of `samples` with the `melody` model.

    Where it deviates from `notes` by MAX_DEVIATION_SEMITONES or more, use the note's pitch instead.
    """
    times = np.arange(count_frames(len(samples))) / FRAME_RATE
    estimated_pitches = (
        transcribe(samples, "zoo://melody", sample_rate=SAMPLE_RATE, rhythm_model=None).contour or Contour()
    ).pitches_at(times)
    contour = np.zeros_like(estimated_pitches)
    for onset, offset, pitch, *_ in notes.to_rows():
        contour[(times >= onset + 1 / FRAME_RATE) & (times < offset - 1 / FRAME_RATE)] = pitch
    for onset, offset, pitch, *_ in notes.to_rows():
        is_near_note = (times >= onset - NOTE_MARGIN_SECONDS) & (times < offset + NOTE_MARGIN_SECONDS)
        is_consistent = is_near_note & (abs(estimated_pitches - pitch) < MAX_DEVIATION_SEMITONES)
        contour[is_consistent] = estimated_pitches[is_consistent]
    return contour


def _reestimate_pitches(notes: NoteArray, contour: np.ndarray) -> NoteArray:
    """Set the pitch of each of `notes` to its median in `contour`, as SSVD's labels are about 4 Hz sharp."""
    median_pitches = notes.pitch.copy()
    for index, (onset, offset) in enumerate(zip(notes.onset, notes.offset, strict=True)):
        if (pitches := contour[int(onset * FRAME_RATE) + 1 : int(offset * FRAME_RATE)]).any():
            median_pitches[index] = np.median(pitches[pitches > 0])
    return notes.replace(pitch=median_pitches)


def _to_int16(tracks: np.ndarray) -> np.ndarray:
    return (tracks * (PEAK_AMPLITUDE / max(float(abs(tracks).max()), 1e-9))).astype(np.int16)
