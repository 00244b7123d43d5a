"""`kn.evaluate`: validates reference labels, and pairs them with estimates from a model or from files."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_notes.core.annotations import Annotations
from keras_notes.core.contour import Contour
from keras_notes.core.errors import LabelError, LabelWarning, OptionError, format_list
from keras_notes.core.files import StrPath
from keras_notes.core.notes import Notes
from keras_notes.core.registry import DEFAULT_MODEL
from keras_notes.evaluation.label_checks import check_alignment, check_label_times, find_last_onset, measure_duration
from keras_notes.evaluation.metrics import compute_metrics, compute_note_f1
from keras_notes.evaluation.self_labels import remove_self_labels
from keras_notes.formats.labels import read_estimate
from keras_notes.formats.recording_sources import find_evaluation_subset
from keras_notes.formats.splits import LabelledRecording
from keras_notes.inference.transcription import transcribe_all
from keras_notes.runtime.graph import Graph
from keras_notes.runtime.loading import load_graph

MIN_ALIGNED_METRIC = 0.5  # the misalignment check is skipped if the metric reaches this value


def evaluate(
    folder: Any,
    model: StrPath | Graph | None = None,
    *,
    estimates: StrPath | None = None,
    subset: str | None = None,
    check_labels: bool = True,
) -> dict[str, float]:
    """Compute a model's metrics on labelled recordings.

    Args:
        folder: A directory or a list of files, as for `kn.data.from_folder`, or the result of `mirdata.initialize`.
        model: As for `transcribe`; by default the default model.
        estimates: Instead of `model`, a directory of another system's note files, with the recordings' relative paths.
        subset: "training", "validation" or "test" of an official split, or "all". By default the official test subset,
            or all recordings if there is none.
        check_labels: Whether to warn of shifted or transposed labels, and reject a model's unedited transcriptions.

    Example:
        >>> kn.evaluate("examples/clips", "piano")["note_f1"] > 0.9
        True
    """
    if model is not None and estimates is not None:
        raise OptionError(f"expected either model or estimates, but got both: {model} and {estimates}")
    if estimates is not None:
        results = read_estimates(find_evaluation_subset(folder, subset), estimates, check_labels)
    else:
        graph = load_graph(model or DEFAULT_MODEL)
        results = transcribe_labelled(find_evaluation_subset(folder, subset), graph, check_labels=check_labels)
    return compute_metrics(list(results.values()))


def read_estimates(
    recordings: Sequence[LabelledRecording], directory: StrPath, check_labels: bool = True
) -> dict[Path, tuple[Annotations, Notes]]:
    """Return each recording's labels and its estimate from `directory`. A missing estimate counts as silence."""
    predictions = _find_estimates(recordings, Path(directory))
    references, durations = _read_references(recordings)
    for path, estimate in predictions.items():
        if not estimate.has_times:
            raise LabelError(f"the estimate for {path.name} has no times; expected notes with onsets")
        if (last_onset := find_last_onset(estimate)) > 2 * durations[path] + 1:  # a system may pad the recording
            raise LabelError(
                f"{path} lasts {durations[path]:.2f} s, but its estimate has a note at {last_onset:.2f} s; "
                "is it not in seconds?"
            )
    has_contours = any(estimate.contour is not None for estimate in predictions.values())
    if not has_contours and all(labels.notes is None for labels in references.values()):
        raise LabelError(f"the labels have only contours, but {directory} has none, such as NAME.f0.csv")
    estimates = {
        path: Notes(estimate.notes or (), (estimate.contour or Contour()) if has_contours else None)
        for path, estimate in predictions.items()
    }
    return _pair_results(
        remove_self_labels(references) if check_labels else references, estimates, durations, check_labels
    )


def _find_estimates(recordings: Sequence[LabelledRecording], directory: Path) -> dict[Path, Annotations]:
    """Read each estimate at the recording's relative path, or directly in `directory` if its stem is unique."""
    label_directories = {
        labelled_recording.path.resolve().parents[depth]
        for labelled_recording in recordings
        for depth in (0, len(labelled_recording.name.parts) - 1)
    }
    if not directory.is_dir() or directory.resolve() in label_directories:
        raise LabelError(f"expected estimates to be a directory other than that of the recordings, but got {directory}")
    stem_counts, estimates = Counter(recording.path.stem.casefold() for recording in recordings), {}
    for recording in recordings:
        estimate = read_estimate(directory / recording.name)
        if estimate is None and stem_counts[recording.path.stem.casefold()] == 1:
            estimate = read_estimate(directory / recording.name.name)
        estimates[recording.path] = estimate
    missing_names = [path.name for path, estimate in estimates.items() if estimate is None]
    if len(missing_names) == len(estimates):
        raise LabelError(f"{directory} has no note file for any recording, such as {Path(missing_names[0]).stem}.mid")
    if missing_names:
        warnings.warn(f"no estimate, scored as silent: {format_list(missing_names, 5)}", LabelWarning, stacklevel=2)
    return {path: estimate or Annotations() for path, estimate in estimates.items()}


def transcribe_labelled(
    recordings: Sequence[LabelledRecording],
    graph: Graph,
    progress: Callable[[float], Any] | None = None,
    check_labels: bool = True,
) -> dict[Path, tuple[Annotations, Notes]]:
    references, durations = _read_references(recordings)
    skipped_paths = [] if graph.spec.has_contour else [path for path in references if references[path].notes is None]
    if len(skipped_paths) == len(references):
        raise LabelError("the recordings have only contour labels, which need a melody model; use --model melody")
    if skipped_names := ", ".join(map(str, skipped_paths)):
        warnings.warn(
            f"skipped, as the model outputs no contour to evaluate: {skipped_names}", LabelWarning, stacklevel=2
        )
    references = {path: labels for path, labels in references.items() if path not in skipped_paths}
    with closing(transcribe_all(references, graph, progress)) as jobs:
        estimates = {path: future.result() for path, future in jobs}
    references = remove_self_labels(references, graph, estimates) if check_labels else references
    return _pair_results(references, estimates, durations, check_labels)


def _read_references(recordings: Sequence[LabelledRecording]) -> tuple[dict[Path, Annotations], dict[Path, float]]:
    """Return the labels and durations of `recordings`. Raise `LabelError` if an onset exceeds the duration."""
    references = {recording.path: recording.read_labels() for recording in recordings}
    durations = {path: measure_duration(path, labels) for path, labels in references.items()}
    for path, labels in references.items():
        check_label_times(labels, durations[path], path)
    return references, durations


def _pair_results(
    references: Mapping[Path, Annotations],
    estimates: Mapping[Path, Notes],
    durations: Mapping[Path, float],
    check_labels: bool,
) -> dict[Path, tuple[Annotations, Notes]]:
    """Pair `references` with `estimates`, padding contours to `durations`. If `check_labels`, check their alignment."""
    results = {}
    for path, labels in references.items():
        contour = None if labels.contour is None else labels.contour.fill_gaps(durations[path])
        results[path] = replace(labels, contour=contour), estimates[path]
    if check_labels:
        check_alignment({path: pair[0] for path, pair in results.items() if not _is_aligned(*pair)})
    return results


def _is_aligned(labels: Annotations, estimate: Notes) -> bool:
    if labels.timed_notes:  # without the edit distance of `compute_metrics`, which takes quadratic time
        return compute_note_f1(labels.timed_notes, estimate.array, with_offsets=False) >= MIN_ALIGNED_METRIC
    metrics = compute_metrics([(labels, estimate)])
    return metrics.get("raw_pitch", metrics.get("recognition_rate", 0)) >= MIN_ALIGNED_METRIC
