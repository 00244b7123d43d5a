"""Render the training clips of `fit_parts.py`: bands, subsets of their parts, and solo piano, with each note's part.

usage: python scripts/render_part_clips.py SOUNDS_DIRECTORY OUTPUT_DIRECTORY

Writes INDEX_LINEUP.flac and INDEX_LINEUP.npy, whose rows are an onset, an offset, a pitch and an index into `PARTS`.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile

from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.synthesis.bands.band import BandRenderer
from keras_notes.synthesis.bands.clips import BandClipGenerator
from keras_notes.synthesis.bands.mixing import mix_stems
from keras_notes.synthesis.bands.parts import Arrangement
from keras_notes.synthesis.pack import BAND_MUSIC, Pack

SEED, CLIP_COUNT, CLIP_SECONDS = 0, 300, 9
PARTS = MELODY, ACCOMPANIMENT, BASS = range(3)
LINEUPS = {  # the fraction of the clips, and the parts that play; only the first two lineups have drums
    "band": (0.58, PARTS),
    "backing": (0.12, (ACCOMPANIMENT, BASS)),
    "duo": (0.06, (MELODY, ACCOMPANIMENT)),
    "piano": (0.08, PARTS),
    "melody": (0.07, (MELODY,)),
    "accompaniment": (0.05, (ACCOMPANIMENT,)),
    "bass": (0.04, (BASS,)),
}


class LabelledArrangement(Arrangement):
    """Stores each note's index into `PARTS` in its `voice` column."""

    def compose_lead(self, *arguments):
        return label_notes(super().compose_lead(*arguments), MELODY)

    def compose_chords(self, *arguments):
        return label_notes(super().compose_chords(*arguments), ACCOMPANIMENT)

    def compose_bass(self, *arguments):
        return label_notes(super().compose_bass(*arguments), BASS)


def label_notes(notes, part):
    return notes.replace(voice=np.full_like(notes.onset, part))


class LabelledBandRenderer(BandRenderer):
    def _sample_arrangement(self, *arguments):
        return LabelledArrangement(**vars(super()._sample_arrangement(*arguments)))


class PartClipGenerator(BandClipGenerator):
    """Acts as its renderer's sampler, to record the notes of each stem."""

    def render_lineup(self, rng, lineup):
        """Return the audio and the label rows of a band that is reduced to `lineup`."""
        self._lineup, stems = lineup, []
        renderer = LabelledBandRenderer(self._material, self, self._sample_count)
        while not stems:
            self._stem_notes = []
            performance = renderer.render_band(rng)
            all_stems = performance.stems  # the pitched stems come first
            stem_indices = [
                i for i, notes in enumerate(self._stem_notes) if notes and notes.voice[0] in LINEUPS[lineup][1]
            ]
            stem_indices = stem_indices[:1] if lineup == "melody" else stem_indices
            stems = [all_stems[index] for index in stem_indices if all_stems[index].audio.any()]
        if lineup in ("band", "backing"):
            stems += all_stems[len(self._stem_notes) :]
        audio = mix_stems(rng, stems, self._sample_count, rng.uniform(*performance.reverb_db))
        label_rows = np.concatenate(
            [np.c_[self._stem_notes[i].to_rows()[:, :3], self._stem_notes[i].voice] for i in stem_indices]
        )
        if lineup == "piano":  # a pianist's left hand is accompaniment
            label_rows[label_rows[:, 3] == BASS, 3] = ACCOMPANIMENT
        return 0.9 * audio / abs(audio).max(), label_rows

    def render_part(self, rng, group, notes):
        self._stem_notes.append(notes)
        return self._sampler.render_part(rng, "piano" if self._lineup == "piano" else group, notes)


def write_clips(generator, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for index in range(CLIP_COUNT):
        rng = np.random.default_rng((SEED, index))
        lineup = str(rng.choice(list(LINEUPS), p=[probability for probability, _ in LINEUPS.values()]))
        audio, label_rows = generator.render_lineup(rng, lineup)
        np.save(output_directory / f"{index:03}_{lineup}.npy", label_rows)
        soundfile.write(output_directory / f"{index:03}_{lineup}.flac", audio, SAMPLE_RATE)


if __name__ == "__main__":
    pack = Pack.load(sys.argv[1], BAND_MUSIC)
    write_clips(PartClipGenerator(pack, CLIP_SECONDS * SAMPLE_RATE, SEED), Path(sys.argv[2]))
