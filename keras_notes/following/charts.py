"""SVG charts of a performance's tempo, timing and intonation along the score."""

from dataclasses import dataclass

import numpy as np

from keras_notes.core.score import ScoreStructure
from keras_notes.following.follower import quarter_to_bar_and_beat
from keras_notes.following.results import NoteResult

HEIGHT, LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 150, 42, 12, 12, 26  # pixels
BAR_LABEL_WIDTH = 40
TEMPO_WINDOW_BEATS = 4
TIMING_LIMIT_BEATS, INTONATION_LIMIT_CENTS = 0.5, 60  # larger values are drawn at the edge


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    quarters: np.ndarray
    values: np.ndarray
    limits: tuple[float, float]
    is_mistake: np.ndarray | None = None  # None for a line chart


def build_charts(notes: list[NoteResult], structure: ScoreStructure) -> list[Chart]:
    """Return the charts for which `notes` have at least two positions."""
    measured_notes = [note for note in notes if note.status in ("right", "wrong") and not note.is_inferred]
    charts = [_build_tempo_chart(measured_notes, structure)]
    for title, caption, value_name, limit in (
        ("Timing", "Beats late (+) or early (−) at the local tempo", "timing_error", TIMING_LIMIT_BEATS),
        ("Intonation", "Cents sharp (+) or flat (−) at A = 440 Hz", "cents", INTONATION_LIMIT_CENTS),
    ):
        rows = [(n.quarter, getattr(n, value_name), bool(getattr(n, title.lower()))) for n in measured_notes]
        quarters, values, is_mistake = np.array([row for row in rows if row[1] is not None], float).reshape(-1, 3).T
        caption += ", by bar. A cross is outside the tolerance."
        charts.append(Chart(title, caption, quarters, values, (-limit, limit), is_mistake > 0))
    return [chart for chart in charts if len(set(chart.quarters.tolist())) > 1]


def render_chart(chart: Chart, structure: ScoreStructure, quarter_range: tuple[float, float], width: int) -> str:
    def quarters_to_x(quarters: np.ndarray) -> list[float]:
        return np.interp(quarters, quarter_range, (LEFT_MARGIN, width - RIGHT_MARGIN)).tolist()

    def values_to_y(values: np.ndarray) -> list[float]:
        return np.interp(values, chart.limits, (HEIGHT - BOTTOM_MARGIN, TOP_MARGIN)).tolist()

    bars = structure.bars[slice(*structure.find_bar_indices(np.array(quarter_range)) + [0, 1])]
    bars, ticks = bars[:: len(bars) * BAR_LABEL_WIDTH // width + 1], np.linspace(*chart.limits, 3)
    elements = [
        f'<text x="{x:.0f}" y="{HEIGHT - 6}" text-anchor="middle">{number}</text>'
        for x, number in zip(quarters_to_x(bars["quarter"]), bars["number"].tolist(), strict=True)
    ]
    for tick, y in zip(ticks.tolist(), values_to_y(ticks), strict=True):
        elements.append(f'<path d="M{LEFT_MARGIN} {y:.0f}H{width - RIGHT_MARGIN}" stroke="#ccc"/>')
        elements.append(f'<text x="{LEFT_MARGIN - 8}" y="{y + 4:.0f}" text-anchor="end">{tick:g}</text>')
    points = [f"{x:.1f},{y:.1f}" for x, y in zip(quarters_to_x(chart.quarters), values_to_y(chart.values), strict=True)]
    if chart.is_mistake is None:
        elements.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="black" stroke-width="1.5"/>')
    else:
        dots = "".join(f"M{points[index]}h0" for index in np.flatnonzero(~chart.is_mistake))
        crosses = "".join(f"M{points[index]}m-3-3 6 6m0-6-6 6" for index in np.flatnonzero(chart.is_mistake))
        elements.append(f'<path d="{dots}" stroke="black" stroke-width="4" stroke-linecap="round"/>')
        elements.append(f'<path d="{crosses}" stroke="#D11A00" stroke-width="1.5"/>')
    attributes = f'viewBox="0 0 {width} {HEIGHT}" font-size="13" role="img" aria-label="{chart.title}"'
    return f"<svg {attributes}>{''.join(elements)}</svg>"


def _build_tempo_chart(notes: list[NoteResult], structure: ScoreStructure) -> Chart:
    times_by_quarter = {note.quarter: note.expected_time for note in notes}
    quarters, times = np.array(sorted(times_by_quarter.items()), float).reshape(-1, 2).T
    beat_quarters = np.array([quarter_to_bar_and_beat(structure, quarter)[2] for quarter in quarters.tolist()])
    end_indices = np.searchsorted(quarters, quarters + TEMPO_WINDOW_BEATS * beat_quarters).clip(max=len(quarters) - 1)
    durations = times[end_indices] - times
    is_valid = (durations > 0) & (quarters[end_indices] - quarters >= beat_quarters)
    earlier_pass_counts = np.r_[0, np.cumsum(times < np.maximum.accumulate(times))]  # as in a first ending
    is_valid &= earlier_pass_counts[end_indices + 1] == earlier_pass_counts[:-1]
    is_valid &= np.diff(quarters, append=np.inf) <= 2 * TEMPO_WINDOW_BEATS * beat_quarters  # not before skipped bars
    tempi = (60 * (quarters[end_indices] - quarters) / beat_quarters)[is_valid] / durations[is_valid]
    midpoints = (quarters + quarters[end_indices])[is_valid] / 2
    max_tempo = 20 * np.ceil(1.1 * min(tempi.max(), 2 * np.median(tempi)) / 20) if len(tempi) else 0
    return Chart("Tempo", "Beats a minute, by bar.", midpoints, tempi, (0, max_tempo))
