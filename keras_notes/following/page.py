"""The HTML report of a `Comparison`: one file with the summary, the marked score, the charts and the recording."""

import base64
import hashlib
import io
import json
from collections import Counter
from html import escape

import av
import numpy as np

from keras_notes import formats
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions, sanitise_text
from keras_notes.following import charts, marked_score
from keras_notes.following.comparison import Comparison
from keras_notes.following.descriptions import describe_mistake, list_findings
from keras_notes.following.results import Mistake

WIDTHS = {"wide": 840, "narrow": 360}  # pixels; the score and the charts are drawn once for each
AUDIO_BIT_RATE = 40000
PRE_ROLL_SECONDS = 0.15

STYLE = """
body { font: 16px/1.4 system-ui, sans-serif; max-width: 840px; margin: auto; padding: 0 12px 80px; background: white;
  color: black; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin: 1.4em 0 0.4em }
ul, ol { padding: 0; list-style: none }
#bars li { display: flex; gap: 10px; align-items: baseline; margin: 6px 0 }
#bars button { flex: none; min-height: 40px; font: inherit; cursor: pointer }
#legend li { display: inline-block; margin-right: 1em }
.icon { width: 1.3em; vertical-align: middle }
.wide > svg, .narrow > svg { display: block; width: 100% }
#score > div > svg { margin-top: 24px; pointer-events: none }
#score svg { overflow: visible }
.narrow { display: none }
@media screen and (max-width: 600px) { .wide { display: none } .narrow { display: block } }
.mark { fill: none; stroke: currentColor; stroke-width: 42 }
.pitch { font-family: sans-serif; font-weight: bold; stroke: white; stroke-width: 90; paint-order: stroke }
#score .bar { fill: transparent; stroke: none; pointer-events: all; cursor: pointer; scroll-margin: 60px 0 100px }
#score .bar:hover, #score .bar:focus { fill: #0001; outline: none }
#score .bar:focus-visible { stroke: black; stroke-width: 30 }
#score .bar.current { fill: #FFE98A }
footer { position: fixed; inset: auto 0 0; padding: 6px 12px; background: white; border-top: 1px solid #ccc }
audio { display: block; width: 100%; max-width: 840px; margin: auto }
@media print { footer { display: none } }
"""

SCRIPT = """
const player = document.querySelector("audio");
const timeline = JSON.parse(player.dataset.timeline);  // rows of a time and a bar index, in order of time
const findBars = (index) => [...document.querySelectorAll(`.bar[data-bar="${index}"]`)];

function playFromTarget(event) {
  const button = event.target.closest("[data-time]");
  if (!button) return;
  event.preventDefault();
  player.currentTime = Number(button.dataset.time);
  player.play().catch(() => {});  // rejects if the user pauses first
  if (!button.matches(".bar")) {
    findBars(button.dataset.bar).find((bar) => bar.getClientRects().length)?.scrollIntoView({ block: "nearest" });
  }
}

document.addEventListener("click", playFromTarget);
document.addEventListener("keydown", (event) => {
  if (event.target.matches(".bar") && ["Enter", " "].includes(event.key)) playFromTarget(event);
});
player.addEventListener("timeupdate", () => {
  const index = timeline.findLast(([time]) => time <= player.currentTime + 0.01)?.[1];
  for (const bar of document.querySelectorAll(".bar.current")) bar.classList.remove("current");
  for (const bar of findBars(index)) bar.classList.add("current");
});
"""


def render_page(comparison: Comparison, default_title: str) -> str:
    """Return the page. Its title is the score's, the score file's stem, or else `default_title`."""
    structure = comparison.score.structure
    assert structure
    file_title = comparison.inputs[-1].stem if comparison.inputs else default_title
    title = escape(formats.add_default_title(WriteOptions(), comparison.score, file_title).resolved_title)
    findings = [("notes", comparison.format_counts()), *list_findings(comparison)]
    if comparison.performance_name:
        findings.insert(0, ("performance", comparison.inputs[0].name))
    summary = "".join(
        f"<li><b>{topic.capitalize()}:</b> {escape(sanitise_text(text))}</li>" for topic, text in findings
    )
    timeline = _list_bar_starts(comparison)
    bar_items = "".join(
        _format_bar(comparison, timeline, mistakes) for mistakes in comparison.group_mistakes().values()
    )
    legend = "".join(f"<li>{marked_score.render_mark_icon(kind)} {kind}</li>" for kind in marked_score.MARK_COLOURS)
    bar_times = {index: time for time, index in timeline}  # of the last pass, whose results the score shows
    score_html = "".join(
        f'<div class="{name}">{marked_score.render_marked_score(comparison, bar_times, width)}</div>'
        for name, width in WIDTHS.items()
    )
    quarters, chart_html = [note.quarter for note in comparison.notes if note.onset is not None], ""
    for chart in charts.build_charts(comparison.notes, structure):
        chart_html += f"<h2>{chart.title}</h2><p>{chart.caption}</p>"
        for name, width in WIDTHS.items():
            svg = charts.render_chart(chart, structure, (min(quarters), max(quarters)), width)
            chart_html += f'<div class="{name}">{svg}</div>\n'
    script_hash = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    audio_url = f"data:audio/mpeg;base64,{base64.b64encode(_encode_mp3(comparison.recording)).decode()}"
    return f"""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{policy}"><title>{title}</title>
<style>{STYLE}</style>
<h1>{title}</h1>
<ul id="summary">{summary}</ul>
<h2>Bars that need work</h2>
{f'<ol id="bars">{bar_items}</ol>' if bar_items else "<p>None.</p>"}
<h2>Score</h2>
<p>Select a bar to play from it. Wrong and extra notes are named above the staff.</p>
<ul id="legend">{legend}</ul>
<div id="score">{score_html}</div>
{chart_html}<footer><audio controls data-timeline="{json.dumps(timeline)}" src="{audio_url}"></audio></footer>
<script>{SCRIPT}</script></html>
"""


def _list_bar_starts(comparison: Comparison) -> list[tuple[float, int]]:
    """Return the playback time and the bar index of each entry into a bar, in order of time."""
    assert comparison.score.structure
    rows = [
        (n.expected_time, n.quarter) for n in comparison.notes if n.expected_time is not None and n.status != "extra"
    ]
    times, quarters = np.array(sorted(rows)).T
    bar_indices = comparison.score.structure.find_bar_indices(quarters + 1e-3)
    is_start = np.diff(bar_indices, prepend=-1) != 0
    start_times = (times[is_start] - PRE_ROLL_SECONDS).clip(0).round(2)
    return list(zip(start_times.tolist(), bar_indices[is_start].tolist(), strict=True))


def _format_bar(comparison: Comparison, timeline: list[tuple[float, int]], mistakes: list[Mistake]) -> str:
    """Return the list item for one bar's `mistakes`, with a button that plays the pass that has the first one."""
    note = mistakes[0].note
    time, index = max((row for row in timeline if row[0] <= (note.expected_time or 0)), default=timeline[0])
    text_counts = Counter(describe_mistake(mistake, comparison) for mistake in mistakes)
    text = ", ".join(f"{text} (×{count})" if count > 1 else text for text, count in text_counts.items())
    attributes = f'data-bar="{index}" data-time="{time}" aria-label="Play from bar {note.bar}"'
    return f"<li><button {attributes}>▶\ufe0e</button><span>Bar {note.bar}: {text}</span></li>\n"


def _encode_mp3(recording: np.ndarray | Notes) -> bytes:
    """Encode the samples `recording`, or a synthesis if it is `Notes`. The bit rate is constant, for exact seeking."""
    samples = recording.to_audio(SAMPLE_RATE) if isinstance(recording, Notes) else recording
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None], np.float32), "fltp", "mono")
    frame.sample_rate = SAMPLE_RATE
    with av.open(output := io.BytesIO(), "w", "mp3") as container:
        stream = container.add_stream("mp3", SAMPLE_RATE, bit_rate=AUDIO_BIT_RATE, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return output.getvalue()
