"""Plots of a model's errors: its worst clips, its errors by key, and its pitch confusion matrix."""

import html
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from keras_notes.core.annotations import Annotations
from keras_notes.core.contour import Contour
from keras_notes.core.errors import AudioError, OutputError
from keras_notes.core.files import StrPath, write_atomically
from keras_notes.core.note_array import NoteArray
from keras_notes.core.notes import Notes, midi_to_note
from keras_notes.core.options import sanitise_text
from keras_notes.evaluation import metrics as evaluation
from keras_notes.formats import png

WORST_CLIP_COUNT = 6
RANKING_METRICS = ("note_f1", "recognition_rate", "overall")  # a clip is ranked by the first of these that it has
NO_PITCH = 128  # the sentinel for a missed or false note's counterpart
ONSET_TOLERANCE_SECONDS, FRAME_SECONDS = 0.05, 0.01

PitchPairs = Iterator[tuple[float, float]]  # (reference pitch, estimated pitch)


def write_report(results: Mapping[Path, tuple[Annotations, Notes]], directory: StrPath) -> Path:
    """Write the plots and an `index.html` into `directory`, and return the path of that page."""
    if Path(directory).is_file():
        raise OutputError(f"expected a directory for the report, but {directory} is a file")
    metrics = {path: evaluation.compute_metrics([pair]) for path, pair in results.items()}
    sort_keys = {
        path: next((clip_metrics[key] for key in RANKING_METRICS if key in clip_metrics), 0)
        for path, clip_metrics in metrics.items()
    }
    worst_paths = sorted(results, key=sort_keys.__getitem__)[:WORST_CLIP_COUNT]
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()

        def write_figure(name: str, axes: Axes, caption: str) -> str:
            (temporary_path / name).write_bytes(png.encode_png(axes))
            caption = html.escape(sanitise_text(caption))
            return f'<figure><img src="{name}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'

        summary = _format_metrics(evaluation.compute_metrics(list(results.values())))
        body_elements = [f"<p>{len(results)} clips. {summary}</p>", "<h2>The worst clips</h2>"]
        for rank, path in enumerate(worst_paths, 1):
            caption = f"{path}: {_format_metrics(metrics[path])}"
            body_elements.append(write_figure(f"worst_{rank}.png", _plot_clip(path, *results[path]), caption))
        for unit, counts in count_confusions(results).items():
            suffix = "" if unit == "notes" else f"_{unit}"
            body_elements.append(f"<h2>Errors, in {unit}</h2>")
            body_elements.append(
                write_figure(f"errors_by_key{suffix}.png", _plot_errors_by_key(counts, unit), "Errors by key")
            )
            axes = _plot_confusion(counts, unit)
            body_elements.append(write_figure(f"confusion{suffix}.png", axes, "True against estimated pitch"))
        html_head = '<!DOCTYPE html>\n<meta charset="utf-8">\n<title>Evaluation</title>'
        style = "<style>body { font-family: sans-serif } img { max-width: 100% }</style>"
        page = "\n".join([html_head, style, "<h1>Evaluation</h1>", *body_elements, ""])
        (temporary_path / "index.html").write_text(page, encoding="utf-8")
    return Path(directory, "index.html")


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())


def count_confusions(results: Mapping[Path, tuple[Annotations, Notes]]) -> dict[str, np.ndarray]:
    """Return confusion matrices (reference key by estimated key) for "notes" and, given contours, for "frames"."""
    matrices: dict[str, np.ndarray] = {}
    for reference, estimate in results.values():
        pairs_by_unit = {}
        if reference.notes is not None:
            pair_notes = _pair_timed_notes if reference.has_times else _pair_untimed_notes
            pairs_by_unit["notes"] = pair_notes(reference.notes, estimate.array)
        if reference.contour and estimate.contour is not None:
            pairs_by_unit["frames"] = _pair_frames(reference.contour, estimate.contour)
        for unit, pairs in pairs_by_unit.items():
            keys = np.rint(list(pairs)).astype(int).reshape(-1, 2).clip(0, NO_PITCH)
            np.add.at(matrices.setdefault(unit, np.zeros((NO_PITCH + 1, NO_PITCH + 1), int)), tuple(keys.T), 1)
    return matrices


def _pair_timed_notes(reference: NoteArray, estimate: NoteArray) -> PitchPairs:
    """Yield `(reference, estimate)` pitches. A miss pairs with the simultaneous false positive nearest in pitch."""
    matches = dict(evaluation.match_notes(reference, estimate))
    false_positive_indices, pitches = set(range(len(estimate))) - set(matches.values()), estimate.pitch.tolist()
    start_indices = np.searchsorted(estimate.onset, reference.onset - ONSET_TOLERANCE_SECONDS).tolist()
    end_indices = np.searchsorted(estimate.onset, reference.onset + ONSET_TOLERANCE_SECONDS, "right").tolist()
    for index, (pitch, start, end) in enumerate(zip(reference.pitch.tolist(), start_indices, end_indices, strict=True)):
        if index in matches:
            yield pitch, pitch
        elif candidates := sorted(
            (abs(pitches[i] - pitch), i) for i in range(start, end) if i in false_positive_indices
        ):
            false_positive_indices.remove(candidates[0][1])
            yield pitch, pitches[candidates[0][1]]
        else:
            yield pitch, NO_PITCH
    yield from ((NO_PITCH, pitches[index]) for index in false_positive_indices)


def _pair_untimed_notes(reference: NoteArray, estimate: NoteArray) -> PitchPairs:
    expected, actual = reference.pitch.tolist(), estimate.rounded_pitch.tolist()
    for _, start, end, actual_start, actual_end in SequenceMatcher(None, expected, actual, False).get_opcodes():
        yield from zip_longest(expected[start:end], actual[actual_start:actual_end], fillvalue=NO_PITCH)


def _pair_frames(reference: Contour, estimate: Contour) -> PitchPairs:
    times = np.arange(0, np.r_[reference.time, estimate.time].max(), FRAME_SECONDS)
    reference_pitch, estimated_pitch = reference.pitches_at(times), estimate.pitches_at(times)
    snapped_pitch = np.where(abs(estimated_pitch - reference_pitch) <= 0.5, reference_pitch, estimated_pitch)
    pairs = np.c_[reference_pitch, snapped_pitch][(reference_pitch > 0) | (estimated_pitch > 0)]
    yield from np.where(pairs > 0, pairs, NO_PITCH).tolist()


def _plot_clip(path: Path, reference: Annotations, estimate: Notes) -> Axes:
    axes, reference_notes, estimated_notes = png.create_axes(sanitise_text(path.name)), reference.notes, estimate.array
    is_untimed = not reference.has_times
    if reference_notes is not None and is_untimed:  # plot by sequence index, with gaps for unpaired notes
        pairs = list(enumerate(_pair_untimed_notes(reference_notes, estimated_notes)))
        rows_by_side = ([(n, n + 0.9, pair[side], 0) for n, pair in pairs if pair[side] != NO_PITCH] for side in (0, 1))
        reference_notes, estimated_notes = map(NoteArray.from_rows, rows_by_side)
    contours = [None, None] if is_untimed else [reference.contour, estimate.contour]
    png.set_axis_limits(axes, [reference_notes, estimated_notes], contours)
    if is_untimed:
        axes.set_xlabel("notes, in order")
    else:
        with suppress(AudioError):
            png.draw_spectrogram(axes, (path, None))
    if reference_notes is not None:
        png.draw_notes(axes, reference_notes, facecolor=(png.BLUE, 0.6), edgecolor="none", label="truth")
    png.draw_notes(axes, estimated_notes, facecolor=(png.ORANGE, 0.35), edgecolor=png.RED, label="estimate")
    for contour, colour, label in zip(contours, (png.BLUE, png.RED), ("true", "estimated"), strict=True):
        if contour:
            png.draw_contour(axes, contour, color=colour, label=f"{label} contour")
    axes.legend(loc="upper right", ncols=4)
    return axes


def _get_key_range(counts: np.ndarray) -> np.ndarray:
    used_keys = np.flatnonzero((counts.sum(axis=0) + counts.sum(axis=1))[:NO_PITCH])
    return np.arange(used_keys[0], used_keys[-1] + 1) if len(used_keys) else np.arange(60, 73)


def _get_ticks(keys: np.ndarray) -> tuple[list[int], list[str]]:
    tick_indices = [index for index, key in enumerate(keys) if len(keys) < 30 or key % 12 == 0]
    return tick_indices, [midi_to_note(keys[index]) for index in tick_indices]


def _plot_errors_by_key(counts: np.ndarray, unit: str) -> Axes:
    keys, correct_counts = _get_key_range(counts), counts.diagonal()
    miss_counts = (counts.sum(axis=1) - correct_counts)[keys]
    false_counts = (counts.sum(axis=0) - correct_counts)[keys]
    title = f"Of {counts[:NO_PITCH].sum()} true {unit}, {miss_counts.sum()} missed; {false_counts.sum()} false ones"
    axes = png.create_axes(title)
    axes.bar(np.arange(len(keys)) - 0.2, miss_counts, 0.4, color=png.BLUE, label="missed")
    axes.bar(np.arange(len(keys)) + 0.2, false_counts, 0.4, color=png.RED, label="false")
    axes.set_xticks(*_get_ticks(keys))
    axes.set(ylabel=unit, ylim=(0, 1.1 * max(miss_counts.max(), false_counts.max(), 1)))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return axes


def _plot_confusion(counts: np.ndarray, unit: str) -> Axes:
    keys = _get_key_range(counts)
    indices = np.r_[keys, NO_PITCH]
    axes = png.create_axes("Confusion matrix", (8.5, 7.5))
    masked_counts = np.ma.masked_equal(counts[np.ix_(indices, indices)], 0)
    image = axes.imshow(masked_counts, "viridis_r", norm=LogNorm(1, max(counts.max(), 10)), origin="lower")
    tick_indices, tick_labels = _get_ticks(keys)
    axes.set_xticks([*tick_indices, len(keys)], [*tick_labels, "missed"], rotation=90)
    axes.set_yticks([*tick_indices, len(keys)], [*tick_labels, "false"])
    axes.set(xlabel="estimate", ylabel="truth")
    axes.figure.colorbar(image, ax=axes, label=unit, shrink=0.8)
    return axes
