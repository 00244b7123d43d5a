"""Substitutes for the papers' data sets: sequences of eight pitches on one piano, and unaccompanied singing."""

from collections.abc import Sequence

import numpy as np

from keras_notes.core.annotations import Annotations, Clip
from keras_notes.core.constants import EIGHT_NOTES
from keras_notes.core.errors import ModelError
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis import effects, noise
from keras_notes.synthesis.clips import ClipGenerator, Excerpt
from keras_notes.synthesis.instruments.piano import Piano
from keras_notes.synthesis.pack import Recording
from keras_notes.synthesis.signals import compute_rms, sample_gain, sample_item

SPLITS = ("training", "validation", "test")


class EightNoteClipGenerator(ClipGenerator):
    """Generates random sequences on the pack's first piano, or a modelled one, with light reverb and noise."""

    def __post_init__(self) -> None:
        self._piano = Piano((0,), next(iter(self.pack.pianos.values()), None), is_in_tune=True)

    def generate_clip(self, index: int) -> Clip:
        rng = np.random.default_rng((self.seed, index))
        intervals = rng.uniform(0.35, 0.7) * rng.choice([0.6, 1, 1, 1, 2], int(5 * self.seconds) + 1)
        onsets = np.cumsum(intervals) - intervals + rng.uniform(0.1, 0.5)
        offsets = onsets + intervals * rng.uniform(0.6, 1, len(intervals))
        note_rows = np.c_[onsets, offsets, rng.choice(EIGHT_NOTES, len(onsets)), rng.integers(55, 100, len(onsets))]
        notes = NoteArray.from_rows(note_rows[onsets < self.seconds - 0.3])
        audio = effects.apply_reverb_and_eq(rng, self._piano.render(rng, notes, 0, self.length), max_wet_db=-10)
        audio = audio / compute_rms(audio) + noise.generate_background(rng, self.length) * sample_gain(rng, -55, -35)
        return Clip(0.05 * audio, Annotations(notes))


def split_by_singer(songs: Sequence[Recording]) -> dict[str, list[Recording]]:
    """Split `songs` by singer. Of every six in alphabetical order, the second is "validation" and the third "test"."""
    singers = sorted({song.performer for song in songs})
    if len(singers) < len(SPLITS):
        raise ModelError(f"a split by singer needs at least 3 singers, got {len(singers)}; see prepare --karaoke")
    split_names = {singer: SPLITS[index % 6 if index % 6 < len(SPLITS) else 0] for index, singer in enumerate(singers)}
    return {split: [song for song in songs if split_names[song.performer] == split] for split in SPLITS}


class VoiceClipGenerator(ClipGenerator):
    """Generates pitch-shifted excerpts of the training split's singers, without accompaniment."""

    def __post_init__(self) -> None:
        self._songs = split_by_singer(self.pack.songs)["training"]

    def generate_clip(self, index: int) -> Clip:
        rng = np.random.default_rng((self.seed, index))
        excerpt = Excerpt(rng, sample_item(rng, self._songs), self.length, rng.uniform(-4, 6))
        return Clip(0.05 * excerpt.read_track(1)[effects.PRE_ROLL :], Annotations(contour=excerpt.get_contour()))
