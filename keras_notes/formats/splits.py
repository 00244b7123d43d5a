"""Labelled recordings, and their division into training, validation and test subsets."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_notes.core.annotations import Annotations
from keras_notes.core.errors import LabelError, OptionError, SkippedWarning

SUBSETS = ("training", "validation", "test", "all")
UNKNOWN_SPLIT = "unknown"  # of a MAESTRO recording whose metadata file is missing


@dataclass(frozen=True)
class LabelledRecording:
    """An audio file with either `read_labels`, or a `score` that the caller must align."""

    path: Path
    name: Path  # relative to the root directory of its collection
    group: Hashable  # a random split keeps a group together
    split: str | None = None  # its subset in the data set's official split
    read_labels: Callable[[], Annotations] = Annotations
    score: Path | None = None


def normalize_split(name: str) -> str:
    return "training" if name == "train" else name


def select_for_training(
    recordings: Sequence[LabelledRecording], subset: str | None, fraction: float | None = None, seed: int = 0
) -> list[list[LabelledRecording]]:
    """Return the recordings of `subset`, or those of the training and the validation subset if it is "both".

    An official split takes priority over a random one of `fraction`. If `subset` is None, the result has all
    recordings that no official split holds out.
    """
    splits = {recording.split for recording in recordings}
    if subset in ("all", "test"):
        return [select_subset(recordings, subset)]
    if UNKNOWN_SPLIT in splits:
        path = next(recording.path for recording in recordings if recording.split == UNKNOWN_SPLIT)
        raise LabelError(
            f"{path} is from MAESTRO and may be a test piece; copy the metadata file that lists it, such as "
            'maestro-v3.0.0.csv, into its directory or one above, or load it with subset="all"'
        )
    if subset is None:
        return [select_subset(recordings, None, default_split="training")]
    subset_names = ("training", "validation") if subset == "both" else (subset,)
    if "validation" in splits:
        if fraction:
            message = f"ignored validation_split={fraction}, as the data set has an official validation subset"
            warnings.warn(message, SkippedWarning, stacklevel=2)
        return [select_subset(recordings, name) for name in subset_names]
    if any(splits) and subset == "validation":  # another call's official training subset would include it
        raise OptionError('the official split has no validation subset; pass subset="both" and a validation_split')
    training_recordings = select_subset(recordings, "training")
    if not fraction:
        if any(splits) and subset == "training":
            return [training_recordings]
        raise LabelError(f"subset={subset!r} needs a validation_split, as there is no official validation subset")
    training, validation = split_recordings(
        training_recordings, fraction, seed, [recording.group for recording in training_recordings]
    )
    return [training if name == "training" else validation for name in subset_names]


def select_subset(
    recordings: Sequence[LabelledRecording], subset: str | None, default_split: str = "test"
) -> list[LabelledRecording]:
    """Select an official `subset`. If it is None, select `default_split` and warn about the omitted recordings.

    Recordings without an official split belong to "training" and to the default.
    """
    if subset not in (None, *SUBSETS):
        raise OptionError(f"expected a subset of {', '.join(SUBSETS)} or None, but got {subset!r}")
    accepted_splits = {subset or default_split, None} if subset in (None, "training") else {subset}
    selected_recordings = [
        recording for recording in recordings if subset == "all" or recording.split in accepted_splits
    ]
    split_counts = Counter(recording.split or "unassigned" for recording in recordings)
    summary = ", ".join(f"{count} {split}" for split, count in sorted(split_counts.items()))
    if not selected_recordings:
        raise LabelError(
            f'no recording is in an official {subset or default_split} subset (found {summary}); subset="all" selects '
            "every recording"
        )
    if subset is None and len(selected_recordings) < len(recordings):
        message = f"using the official {default_split} subset (found {summary}); the option subset selects another"
        warnings.warn(message, SkippedWarning, stacklevel=2)
    return selected_recordings


def split_recordings[Item](
    recordings: Sequence[Item], fraction: float, seed: int, groups: Sequence[Hashable] | None = None
) -> tuple[list[Item], list[Item]]:
    """Randomly split `recordings` into (training, validation), with `fraction` of the groups in validation.

    `groups` has one key per recording, and equal keys stay in one subset. By default each recording is a group.
    """
    groups = range(len(recordings)) if groups is None else groups
    unique_groups = list(dict.fromkeys(groups))
    if (group_count := len(unique_groups)) < 2:
        raise LabelError(f"validation_split needs at least two recordings that are unrelated, but got {group_count}")
    validation_count = min(math.ceil(fraction * group_count - 1e-9), group_count - 1)
    indices = np.random.default_rng(seed).permutation(group_count)[:validation_count]
    validation_groups = {unique_groups[index] for index in indices}
    pairs = list(zip(recordings, groups, strict=True))
    training = [recording for recording, group in pairs if group not in validation_groups]
    return training, [recording for recording, group in pairs if group in validation_groups]
