"""A reader of Humdrum **kern scores for `collect_scores.py`. It ignores repeats, ornaments and cross-staff notes."""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from keras_notes.core.score import BAR_DTYPE, DEFAULT_TEMPO, SCORE_NOTE_DTYPE, Score, ScoreStructure

# Typical quarter notes per minute in 4/4, for a score without a metronome mark. The first match applies.
TEMPO_BY_TERM = {
    **{"Prest": 176, "Vivac": 150, "Vivo": 144, "Allegretto": 104, "Allegro mod": 116, "Allegro": 132},
    **{"Moderato": 98, "Andantino": 76, "Andante": 68, "Larghetto": 56, "Lento": 56, "Adagio": 50, "Larg": 48},
    **{"Grave": 42, "Mazur": 144, "Vals": 168, "Walc": 168, "Menuet": 126, "Polon": 94, "Polka": 112, "Krakow": 116},
}
# Multiplies those tempi: a slow 2/4 is counted in eighths, and 2/2 and compound metres in longer beats.
TEMPO_FACTORS = {(2, 4): 0.85, (2, 2): 1.4, (3, 2): 1.4, (3, 8): 0.72, (6, 8): 1.08, (9, 8): 1.08, (12, 8): 1.15}
DURATION_PATTERN = re.compile(r"(\d+)(?:%(\d+))?")
PITCH_PATTERN = re.compile(r"([a-gA-G])\1*")
METRE_PATTERN = re.compile(r"\*M(\d+)/(\d+)$")


@dataclass
class Spine:
    staff: int | None  # from the top; None if the spine has no notes
    quarter: float = 0.0  # the position of its next note or rest


@cache
def parse_token(token):
    """Return the duration of `token` in quarter notes, and (duration, pitch, fifths, is tied over) for each note."""
    durations, notes = [], []
    for text in token.split():
        duration = durations[0] if durations else 0.0
        if match := DURATION_PATTERN.search(text):
            whole_notes = int(match[2] or 1) / int(match[1]) if int(match[1]) else 2 ** len(match[1])
            duration = 4 * whole_notes * (2 - 0.5 ** text.count("."))
        durations.append(0.0 if "q" in text.lower() else duration)
        if "r" not in text and "yy" not in text and (match := PITCH_PATTERN.search(text)):
            letter, alteration = match[1].upper(), text.count("#") - text.count("-")
            octave = 3 + len(match[0]) if match[1].islower() else 4 - len(match[0])
            fifths = "FCGDAEB".index(letter) - 1
            pitch = 12 * (octave + 1) + 7 * fifths % 12 + alteration
            notes.append((durations[-1], pitch, fifths + 7 * alteration, "]" in text or "_" in text))
    return durations[0] if durations else 0.0, notes


def read_kern(text):
    """Return the `Score` in `text`, with one part for each staff, and each staff's instrument code from the top."""
    spines, instruments, rows, row_by_key = [], [], [], {}
    metre, sharps, bars, tempo_marks = (4, 4), 0, {}, {}
    for line in text.splitlines():
        tokens = line.split("\t")
        if line.startswith("**"):
            instruments = [""] * tokens.count("**kern")
            staves = iter(reversed(range(len(instruments))))
            spines = [Spine(next(staves) if token == "**kern" else None) for token in tokens]
        elif line.startswith(("!", "*", "=")):
            quarter = round(max((spine.quarter for spine in spines), default=0.0), 4)
            if line.startswith("="):
                spines, bars[quarter] = [Spine(spine.staff, quarter) for spine in spines], (*metre, sharps)
            elif line.startswith("*"):
                for spine, token in zip(spines, tokens, strict=True):
                    if match := METRE_PATTERN.match(token):
                        metre = int(match[1]), int(match[2])
                    elif token.startswith("*k["):
                        sharps = token.count("#") - token.count("-")
                    elif match := re.match(r"\*MM([1-9][\d.]*)$", token):
                        tempo_marks[quarter] = float(match[1])
                    elif spine.staff is not None and re.match(r"\*I[a-z]", token):
                        instruments[spine.staff] = token[2:]
                if quarter in bars or not quarter:
                    bars[quarter] = (*metre, sharps)
                spines = apply_manipulators(spines, tokens)
            elif term := find_tempo_term(line):
                is_measured = isinstance(tempo_marks.get(quarter), float)
                tempo_marks[quarter] = tempo_marks[quarter] if is_measured else term
        elif line:
            for voice, (spine, token) in enumerate(zip(spines, tokens, strict=True)):
                if spine.staff is None or token == ".":
                    continue
                duration, notes = parse_token(token)
                for value, pitch, fifths, is_tied in notes:
                    if is_tied and (spine.staff, pitch) in row_by_key:
                        row_by_key[spine.staff, pitch][1] += value
                    else:
                        row = [round(spine.quarter, 4), value, pitch, fifths, spine.staff, spine.staff, voice]
                        row_by_key[spine.staff, pitch] = row
                        rows.append(row)
                spine.quarter += duration
    return build_score(rows, bars, tempo_marks), instruments


def find_tempo_term(comment):
    """Return the first key of `TEMPO_BY_TERM` in `comment`, if that is a title or printed text, or else None."""
    is_printed = comment.startswith(("!!!OMD", "!!!OTL")) or "LO:TX" in comment
    return next((term for term in TEMPO_BY_TERM if is_printed and (term in comment or term.upper() in comment)), None)


def apply_manipulators(spines, tokens):
    """Return the spines after the splits, joins and terminators among `tokens`."""
    new_spines = []
    for index, (spine, token) in enumerate(zip(spines, tokens, strict=True)):
        if token == "*v" and index and tokens[index - 1] == "*v" and spines[index - 1].staff == spine.staff:
            new_spines[-1].quarter = max(new_spines[-1].quarter, spine.quarter)
        elif token != "*-":
            new_spines += [spine, replace(spine)] if token == "*^" else [spine]
    return new_spines


def build_score(rows, signatures_by_quarter, tempo_marks):
    """Build a `Score` with a padded pickup bar. The values of `tempo_marks` are tempi or keys of `TEMPO_BY_TERM`."""
    records = np.array(sorted(map(tuple, rows)), SCORE_NOTE_DTYPE)
    bars = np.array([(q, 0, *fields, 0) for q, fields in sorted(signatures_by_quarter.items())], BAR_DTYPE)
    structure = ScoreStructure(bars, np.zeros(0))
    tempi = [
        (quarter, TEMPO_BY_TERM[mark] * TEMPO_FACTORS.get(structure.find_bars(quarter).item()[2:4], 1))
        if isinstance(mark, str)
        else (quarter, mark)
        for quarter, mark in ({0.0: float(DEFAULT_TEMPO)} | tempo_marks).items()
    ]
    tempi = np.array(sorted(tempi))
    padding_quarters = max(structure.metres[0].bar_quarters - bars["quarter"][1], 0)
    for quarters in (records["quarter"], bars["quarter"][1:], tempi[1:, 0]):
        quarters += padding_quarters
    return Score.from_records(records, replace(structure, tempi=tempi))
