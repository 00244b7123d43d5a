"""The `tf.data` pipelines. Each yields `(audio, labels)` batches in the format of `batches.collate_clips`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_notes.audio import read_samples
from keras_notes.core.annotations import BATCH_SCHEMA, Annotations, Clip
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import Contour
from keras_notes.core.errors import LabelError, OptionError
from keras_notes.core.files import StrPath
from keras_notes.core.notes import Note, Notes
from keras_notes.data import corpus
from keras_notes.data.batches import Batch, collate_clips
from keras_notes.data.rhythm_corpus import RHYTHM_CLIP_SECONDS, load_rhythm_directory
from keras_notes.data.sources import create_clip_source
from keras_notes.formats import mirdata_tracks
from keras_notes.formats.labels import RecordingFiles
from keras_notes.formats.recording_sources import find_training_subsets
from keras_notes.formats.splits import SUBSETS, split_recordings
from keras_notes.synthesis.effects import apply_reverb_and_eq
from keras_notes.synthesis.microphone import add_noise, add_user_noise
from keras_notes.synthesis.pack import Pack

_LABEL_SPECS = {
    name: tf.TensorSpec([None, *(size if isinstance(size, int) else None for size in shape)], dtype)
    for name, (dtype, shape) in BATCH_SCHEMA.items()
}
BATCH_SIGNATURE = tf.TensorSpec((None, None), tf.float32), _LABEL_SPECS
BATCH_SIZE = 4


def synthetic(
    sounds: StrPath | None = None,
    *,
    soundfont: StrPath | None = None,
    program: int | str | None = None,
    music: str = "lines",
    noise: StrPath | None = None,
    batch_size: int = BATCH_SIZE,
    clip_seconds: float = 3.0,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Return an infinite dataset of synthetic music with random reverb and noise. Pass `steps_per_epoch` to `fit`.

    Args:
        sounds: A directory written by `keras-notes prepare`. If None, all instruments and music are generated.
        soundfont: A SoundFont file, one instrument of which renders all the music. Requires fluidsynth.
        program: That instrument's name or number; by default the first.
        music: "lines" (monophonic), "piano", "ensembles" (any instruments), "songs" (melody and accompaniment) or
            "bands" (beats and drum hits).
        noise: A directory of noise recordings to mix in.
        batch_size, clip_seconds: The number of clips per batch, and the duration of each.
        seed: The random seed. If None, `keras.utils.set_random_seed` determines it.

    Example:
        >>> audio, labels = next(iter(kn.data.synthetic(music="piano")))
        >>> tuple(audio.shape)
        (4, 48000)
    """
    instrument = None
    if soundfont:
        from keras_notes.synthesis.instruments import note_banks

        instrument = note_banks.render_instrument(Path(soundfont), program)
    seed, noises = _resolve_seed(seed), corpus.load_noises(noise) if noise else []
    pack = Pack.load(sounds, music) if sounds else Pack()
    generate_clip = create_clip_source(music, pack, clip_seconds, seed, instrument=instrument)

    def build_batch(step: int) -> Batch:
        rng = np.random.default_rng((seed, step))
        clips = map(generate_clip, range(step * batch_size, (step + 1) * batch_size))
        return collate_clips([replace(clip, audio=add_user_noise(rng, clip.audio, noises)) for clip in clips])

    return build_step_dataset(build_batch)


def build_step_dataset(build_batch: Callable[[int], Batch], first_step: int = 0) -> tf.data.Dataset:
    """Build the infinite dataset of `build_batch(step)` for each `step` from `first_step`."""
    return tf.data.Dataset.counter(first_step).map(_wrap_numpy_fn(lambda step: build_batch(int(step)))).prefetch(2)


def from_folder(folder: RecordingFiles, *, check_labels: bool = True, rhythm: bool = False, **options: Any) -> Any:
    """Load a dataset from recordings, each with a label file or musical score of the same name.

    MAESTRO and MusicNet are recognised by their layouts, and give only their official training subset by default.

    Args:
        folder: A directory, searched recursively; or a list of recordings, or of (recording, label file) pairs. The
            audio may be larger than memory.
        check_labels: Whether to warn of shifted or transposed labels, and reject a model's unedited transcriptions.
        rhythm: Whether to read a directory's `NAME.beats.csv` and `NAME.drums.csv` instead, for the rhythm model.
        subset: As for `from_arrays`; or without `validation_split`, an official subset, which may be "test"; or "all".
        batch_size, clip_seconds, validation_split, split_seed, seed, shuffle, augment, noise: As for `from_arrays`.

    Example:
        >>> audio, labels = next(iter(kn.data.from_folder("examples/clips", batch_size=2)))
        >>> tuple(labels["notes"].shape)
        (2, 64, 4)
    """
    if not rhythm:
        return _DatasetOptions(**options).load(folder, check_labels)
    if not isinstance(folder, str | os.PathLike):
        raise OptionError(f"expected a directory with rhythm=True, but got {type(folder).__name__}")
    dataset_options = _DatasetOptions(**{"clip_seconds": RHYTHM_CLIP_SECONDS, **options})
    return dataset_options.build(dataset_options.split_clips(load_rhythm_directory(folder)))


def from_mirdata(dataset: Any, data_home: StrPath | None = None, *, check_labels: bool = True, **options: Any) -> Any:
    """Load a public data set through mirdata, which the extra `data` installs. This downloads nothing.

    Args:
        dataset: A name such as "maestro", "guitarset" or "vocadito", or the result of `mirdata.initialize`.
        data_home: The directory that mirdata downloaded the named data set to; by default mirdata's own default.
        check_labels: As for `from_folder`.
        subset: "training", "validation", "both", "test" or "all". By default the official training subset, or all
            tracks if there is no official split. Such a data set has a fixed validation subset, and no test subset.
        batch_size, clip_seconds, validation_split, split_seed, seed, shuffle, augment, noise: As for `from_arrays`.

    Example:
        >>> import mirdata
        >>> mirdata.initialize("guitarset", "GuitarSet").download()  # doctest: +SKIP
        >>> training, validation = kn.data.from_mirdata("guitarset", "GuitarSet", subset="both")  # doctest: +SKIP
    """
    dataset_options = _DatasetOptions(**options)
    if not mirdata_tracks.is_dataset(dataset):
        dataset = mirdata_tracks.initialize_dataset(dataset, data_home)
    elif data_home is not None:
        raise OptionError(f"expected no data_home with an initialized data set, but got {data_home}")
    return dataset_options.load(dataset, check_labels)


def from_arrays(
    audio: Sequence[ArrayLike], notes: Sequence[Any], *, sample_rate: float | None = None, **options: Any
) -> Any:
    """Build a dataset from recordings in memory.

    Args:
        audio: One array of samples for each recording.
        notes: For each recording, `Notes`; a `Contour`; rows of onset, offset, pitch and optionally velocity; or, with
            no times at all, the pitches in order.
        sample_rate: The sample rate of `audio`, in Hz. It is required.
        batch_size: Clips per batch; by default 4, or fewer if a batch of untimed recordings would exceed 60 s.
        clip_seconds: Longer recordings are cut into clips, unless their notes have no times; 4 by default.
        validation_split: The fraction of the recordings to use for validation.
        subset: With a split, "training", "validation", or "both" for that pair of datasets.
        split_seed: Selects the split; 0 by default. Give each subset the same one.
        seed: Seeds the shuffling and the augmentation, but not the split.
        shuffle: Whether each epoch has a new order; True by default.
        augment: Whether to add random reverb and noise to the training subset; False by default.
        noise: A directory of noise recordings to mix in. The validation subset has the same mix each epoch.

    Example:
        >>> len(kn.data.from_arrays([np.zeros(16000)], [[(0.1, 0.5, 60)]], sample_rate=16000))
        1
    """
    if len(audio) != len(notes) or not len(audio):
        raise LabelError(f"expected audio and notes of equal, nonzero length, but got {len(audio)} and {len(notes)}")
    dataset_options, clips = _DatasetOptions(**options), []
    for index, (samples, labels) in enumerate(zip(audio, notes, strict=True)):
        name, samples = f"recording {index}", read_samples(samples, SAMPLE_RATE, sample_rate)
        clips.append(corpus.create_clip(samples, _to_annotations(labels, name), name))
    return dataset_options.build(dataset_options.split_clips(clips))


def _to_annotations(labels: Any, name: str) -> Annotations:
    if isinstance(labels, Contour):
        return Annotations(contour=labels)
    try:
        if any(np.isscalar(label) for label in labels):
            return Annotations.from_pitches([Note(0, 0, pitch).pitch for pitch in labels])
        notes = Notes(row if isinstance(row, Note) else Note(*row) for row in labels)
    except (LabelError, TypeError) as error:
        raise LabelError(f"{name}: {error}") from error
    return Annotations(notes.array, getattr(labels, "contour", None))


@dataclass(frozen=True)
class _DatasetOptions:
    """The options that the loaders share. `from_arrays` documents them."""

    batch_size: int | None = None
    clip_seconds: float = 4.0
    validation_split: float | None = None
    subset: Literal["training", "validation", "both", "test", "all"] | None = None
    split_seed: int = 0
    seed: int | None = None
    shuffle: bool = True
    augment: bool = False
    noise: StrPath | None = None

    def __post_init__(self) -> None:
        validation_split, subset = self.validation_split, self.subset
        batch_size, clip_seconds = self.batch_size, self.clip_seconds
        if validation_split and not (0 < validation_split < 1 and subset in ("training", "validation", "both")):
            raise LabelError(
                'expected a validation_split between 0 and 1 together with a subset of "training", "validation" or '
                f'"both", but got {validation_split} and {subset!r}'
            )
        if subset not in (None, "both", *SUBSETS):
            raise OptionError(f"expected a subset of {', '.join(SUBSETS)}, both or None, but got {subset!r}")
        if not clip_seconds > 0 or (batch_size is not None and batch_size < 1):
            raise OptionError(
                f"expected a positive batch_size and clip_seconds, but got {batch_size} and {clip_seconds}"
            )

    def load(self, source: Any, check_labels: bool) -> Any:
        """Build the datasets from the files of `source`, and decode only those of `subset`."""
        subsets = find_training_subsets(source, self.subset, self.validation_split, self.split_seed)
        return self.build([list(corpus.load_recordings(subset, check_labels).values()) for subset in subsets])

    def split_clips(self, clips: list[Clip]) -> list[list[Clip]]:
        if self.subset in (None, "all"):
            return [clips]
        if not self.validation_split:
            raise LabelError(f"subset={self.subset!r} needs a validation_split, as there is no official split")
        training_clips, validation_clips = split_recordings(clips, self.validation_split, self.split_seed)
        return (
            [training_clips, validation_clips]
            if self.subset == "both"
            else [training_clips if self.subset == "training" else validation_clips]
        )

    def build(self, subsets: list[list[Clip]]) -> Any:
        """Build a dataset from `subsets[0]`, or a (training, validation) pair from both if `self.subset` is "both"."""
        noises = corpus.load_noises(self.noise) if self.noise else []
        untimed_lengths = [len(clip.audio) for clips in subsets for clip in clips if not clip.annotations.has_times]
        max_batch_size = corpus.MAX_UNTIMED_SECONDS * SAMPLE_RATE // max(untimed_lengths, default=1)
        batch_size = self.batch_size or int(np.clip(max_batch_size, 1, BATCH_SIZE))

        def build_subset(clips: list[Clip], is_training: bool) -> tf.data.Dataset:
            def build_batch(spans: np.ndarray, seed: int) -> Batch:
                rng, batch_clips = np.random.default_rng(abs(seed)), []
                for clip in (clips[index].crop(start, end) for index, start, end in spans.tolist()):
                    is_augmented = self.augment and is_training
                    audio = add_noise(rng, apply_reverb_and_eq(rng, clip.audio)) if is_augmented else clip.audio
                    batch_clips.append(replace(clip, audio=add_user_noise(rng, audio, noises)))
                return collate_clips(batch_clips)

            spans = [(index, *span) for index, clip in enumerate(clips) for span in clip.split_spans(self.clip_seconds)]
            span_dataset = tf.data.Dataset.from_tensor_slices(np.array(spans, np.int64))
            if self.shuffle and is_training:
                span_dataset = span_dataset.shuffle(len(spans), seed=_resolve_seed(self.seed))
            seed_dataset = tf.data.Dataset.random(_resolve_seed(self.seed), rerandomize_each_iteration=is_training)
            argument_dataset = tf.data.Dataset.zip(span_dataset.batch(batch_size), seed_dataset)
            return argument_dataset.map(_wrap_numpy_fn(build_batch), tf.data.AUTOTUNE).prefetch(2)

        dataset = build_subset(subsets[0], is_training=self.subset not in ("validation", "test"))
        return (dataset, build_subset(subsets[1], is_training=False)) if self.subset == "both" else dataset


def _wrap_numpy_fn(build_batch: Callable[..., Batch]) -> Callable[..., Any]:
    """Wrap the NumPy function `build_batch` for `Dataset.map`, with outputs that match `BATCH_SIGNATURE`."""
    specs = tf.nest.flatten(BATCH_SIGNATURE)
    dtypes = [spec.dtype for spec in specs]

    def call_numpy_fn(*tensors: tf.Tensor) -> Any:
        arrays = tf.numpy_function(lambda *args: tf.nest.flatten(build_batch(*args)), tensors, dtypes)
        outputs = [tf.ensure_shape(array, spec.shape) for array, spec in zip(arrays, specs, strict=True)]
        return tf.nest.pack_sequence_as(BATCH_SIGNATURE, outputs)

    return tf.autograph.experimental.do_not_convert(call_numpy_fn)


def _resolve_seed(seed: int | None) -> int:
    """Return `seed`, or if it is None a random one that `keras.utils.set_random_seed` determines."""
    return int(np.random.randint(2**31)) if seed is None else seed
