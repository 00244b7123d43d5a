"""Clip generators by `music` name. A clip depends only on its index and the seed, so a resumed run is reproducible."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any

import numpy as np

from keras_notes.core.annotations import Clip
from keras_notes.core.config import TrainingConfig
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.errors import ModelError
from keras_notes.data.batches import ROW_MULTIPLE, Batch, collate_clips
from keras_notes.data.workers import interleave_workers
from keras_notes.synthesis.arrangement_clips import ArrangementClipGenerator
from keras_notes.synthesis.bands.clips import BandClipGenerator
from keras_notes.synthesis.chord_clips import ChordClipGenerator
from keras_notes.synthesis.melody_clips import MelodyClipGenerator
from keras_notes.synthesis.notation_examples import NotationBatchGenerator
from keras_notes.synthesis.pack import Pack
from keras_notes.synthesis.paper_clips import EightNoteClipGenerator, VoiceClipGenerator

GENERATORS: dict[str, Any] = dict.fromkeys(("lines", "piano", "recitals", "ensembles"), ChordClipGenerator)
GENERATORS |= {"songs": MelodyClipGenerator, "eight_notes": EightNoteClipGenerator, "voices": VoiceClipGenerator}
GENERATORS |= {"bands": BandClipGenerator, "arrangements": ArrangementClipGenerator, "bends": ArrangementClipGenerator}
SAMPLES_PER_ROW_BLOCK = 3 * SAMPLE_RATE // 2  # fits the densest music, as each new row count recompiles
SEED_STRIDE = 1_000_000  # between consecutive workers' seeds
REUSE_WINDOW = 500  # a reused clip is among this many most recent clips of its stream and worker

ClipSource = Callable[[int], Clip]


def create_clip_source(music: str, pack: Pack, clip_seconds: float, seed: int, **fields: Any) -> ClipSource:
    """Return a function from a clip index to a `Clip`. `fields` are further arguments of `ClipGenerator`."""
    if music not in GENERATORS:
        raise ModelError(f"expected music to be one of {', '.join(GENERATORS)}, but got {music!r}")
    if fields.get("recording_fractions") and music in ("eight_notes", "voices"):
        raise ModelError(f"music={music!r} replicates a paper's experiment and takes no recordings; remove them")
    return GENERATORS[music](pack, round(clip_seconds * SAMPLE_RATE), seed, music, **fields).generate_clip


def iterate_training_batches(config: TrainingConfig, pack: Pack, first_step: int) -> Iterator[Any]:
    """Iterate over the batches for `config` from `first_step`, interleaving `config.workers` seeded workers."""
    if config.workers > 1:
        worker_starts = (divmod(step, config.workers) for step in range(first_step, first_step + config.workers))
        worker_jobs = [
            (replace(config, workers=1, seed=config.seed + SEED_STRIDE * i), step) for step, i in worker_starts
        ]
        iterate_training_batches(worker_jobs[0][0], pack, 0)  # validate `music` in the parent process
        return interleave_workers(
            [partial(iterate_training_batches, worker_config, pack, step) for worker_config, step in worker_jobs]
        )
    if config.music == "scores":
        generator = NotationBatchGenerator(pack.musical_scores, config.batch_size, config.seed)
        return (generator.generate_batch(step) for step in count(first_step))
    streams = config.split_streams()
    batch_size = sum(stream.batch_size for stream in streams)
    period = config.steps_per_epoch if config.same_clips else None
    return iterate_batches(_mix_streams(streams, pack), batch_size, first_step, period)


def _mix_streams(streams: Sequence[TrainingConfig], pack: Pack) -> ClipSource:
    """Return a source that takes `batch_size` clips from each of `streams` in turn."""
    slots = []  # for each index in a batch: the stream's source, its batch size, and the index in its part
    for stream in streams:
        source = create_clip_source(
            stream.music, pack, stream.clip_seconds, stream.seed, recording_fractions=stream.recordings
        )
        source = _reuse_clips(source, stream.clip_uses, stream.seed) if stream.clip_uses > 1 else source
        slots += [(source, stream.batch_size, offset) for offset in range(stream.batch_size)]

    def get_clip(index: int) -> Clip:
        step, slot_index = divmod(index, len(slots))
        source, batch_size, offset = slots[slot_index]
        return source(step * batch_size + offset)

    return get_clip


def _reuse_clips(source: ClipSource, use_count: int, seed: int) -> ClipSource:
    """Return a source in which one in `use_count` clips is new, and the others are among the last REUSE_WINDOW."""
    source = lru_cache(2 * REUSE_WINDOW)(source)  # reuse reorders the cache, so it needs twice the window

    def get_clip(index: int) -> Clip:
        newest_index, remainder = divmod(index, use_count)
        age = np.random.default_rng((seed, index)).integers(min(newest_index + 1, REUSE_WINDOW)) if remainder else 0
        return source(newest_index - int(age))

    return get_clip


def iterate_batches(source: ClipSource, batch_size: int, start: int = 0, period: int | None = None) -> Iterator[Batch]:
    """Yield batches of `batch_size` clips from `source` indefinitely, from step `start`.

    If `period` is set, reshuffle and repeat the same clips every `period` batches.
    """
    source = cache(source) if period else source
    for step in count(start):
        clip_indices = np.arange(step * batch_size, (step + 1) * batch_size)
        if period:
            shuffled_indices = np.random.default_rng(step // period).permutation(period * batch_size)
            clip_indices = shuffled_indices.take(clip_indices, mode="wrap")
        clips = [source(index) for index in clip_indices.tolist()]
        row_multiple = 32 if period else ROW_MULTIPLE * math.ceil(len(clips[0].audio) / SAMPLES_PER_ROW_BLOCK)
        yield collate_clips(clips, row_multiple=row_multiple)
