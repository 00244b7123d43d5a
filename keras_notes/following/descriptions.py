"""Descriptions in words of a comparison and its mistakes."""

from keras_notes.core.errors import format_list
from keras_notes.core.key import spell_pitch
from keras_notes.following.comparison import Comparison
from keras_notes.following.results import Mistake, NoteResult, list_mistakes

MIN_TUNING_CENTS = 10  # a smaller overall deviation is in tune
MAX_LISTED_PAUSES = 5


def describe_mistake(mistake: Mistake, comparison: Comparison) -> str:
    note, kind = mistake.note, mistake.kind
    if kind == "extra":
        return f"{format_played_pitch(note, comparison)} extra"
    name = _format_pitch(note.pitch, note.quarter, comparison)
    match kind:
        case "wrong":
            return f"{format_played_pitch(note, comparison)} for {name}"
        case "pause":
            return f"pause of {note.timing_error_seconds:.1f} s before {name}"
        case "early" | "late":
            return f"{name} {abs(note.timing_error or 0):.2f} beats {kind}"
        case "flat" | "sharp":
            return f"{name} {abs((note.cents or 0) - (comparison.tuning_cents or 0)):.0f} cents {kind}"
    return f"{name} {kind}"


def format_played_pitch(note: NoteResult, comparison: Comparison) -> str:
    """Return the name of the wrong or extra `note` as it was played, in the score's octave."""
    pitch = note.pitch if note.played is None else note.played
    return _format_pitch(pitch - comparison.transposition, note.quarter, comparison)


def _format_pitch(pitch: int, quarter: float, comparison: Comparison) -> str:
    """Spell `pitch` as the score does at `quarter`, or else as is usual in the key there."""
    notes, structure = comparison.score.array, comparison.score.structure
    assert structure
    min_fifths = min(max(int(structure.find_bars(quarter + 1e-3)["sharps"]) - 3, -7), 0)
    fifths = (7 * pitch - min_fifths) % 12 + min_fifths
    if notes.fifths is not None:
        fifths = int(next(iter(notes.fifths[(notes.pitch == pitch) & (abs(notes.quarter - quarter) < 1e-3)]), fifths))
    letter, alteration, octave = spell_pitch(pitch, fifths)
    return f"{letter}{'#' * alteration}{'b' * -alteration}{octave}"


def list_findings(comparison: Comparison) -> list[tuple[str, str]]:
    """Return the topic and the text of each line of the summary."""
    bar_ranges = (f"{first}-{last}" if first != last else str(first) for first, last in comparison.bars)
    findings = [("bars played", ", ".join(bar_ranges))]
    if comparison.part:
        findings.append(("part", comparison.part))
    if shift := comparison.transposition:
        interval = "an octave" if abs(shift) == 12 else f"{abs(shift) // 12} octaves"
        findings.append(("octave", f"{interval} {'above' if shift > 0 else 'below'} the score"))
    mistakes = list_mistakes(comparison.notes)

    def format_kind_counts(*kinds: str) -> list[str]:
        counts = {kind: sum(mistake.kind == kind for mistake in mistakes) for kind in kinds}
        return [f"{count} note{'s' * (count > 1)} {kind}" for kind, count in counts.items() if count]

    rhythm_texts = format_kind_counts("early", "late")
    if pauses := [f"{m.note.timing_error_seconds:.1f} s in bar {m.note.bar}" for m in mistakes if m.kind == "pause"]:
        rhythm_texts.append(f"paused {format_list(pauses, MAX_LISTED_PAUSES)}")
    findings.append(("rhythm", ", ".join(rhythm_texts) or "as written"))
    if (cents := comparison.tuning_cents) is not None:
        text = f"{abs(cents):.0f} cents {'sharp' if cents > 0 else 'flat'}"
        text = f"{text if abs(cents) >= MIN_TUNING_CENTS else 'in tune'} overall"
        if note_texts := format_kind_counts("flat", "sharp"):
            text += f"; relative to that, {', '.join(note_texts)}"
        findings.append(("tuning", text))
    return findings
