"""Pack the notation model's training scores, and real pianists' timing, for `keras-notes train notation`.

usage: python scripts/collect_scores.py REPOSITORIES_DIRECTORY OUTPUT_DIRECTORY

REPOSITORIES_DIRECTORY has checkouts of these GitHub repositories, all under CC0 or CC BY 4.0:
OpenScore/Lieder, OpenScore/StringQuartets, pl-wnifc/humdrum-chopin-first-editions, pl-wnifc/humdrum-polish-scores and
CPJKU/vienna4x22. No score of a piece in ASAP or MAPS is packed.
"""

import re
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from kern_reader import read_kern

from keras_notes.core.score import BAR_DTYPE, SCORE_NOTE_DTYPE, Score, ScoreStructure
from keras_notes.formats import musicxml_reader
from keras_notes.synthesis.pack import Pack

# Chopin's opus numbers, and the composers, with any piece in ASAP or MAPS. Their songs and quartets are in neither.
EXCLUDED_CHOPIN_OPUSES = {7, 10, 18, 20, 23, 25, 27, 28, 31, 33, 35, 38, 39, 47, 52, 53, 54, 57, 58, 60, 66}
EXCLUDED_COMPOSER_PATTERN = re.compile(
    "Alb.niz|Bach|Balakirev|Beethoven|Borodin|Brahms|Burgm|Chopin|Clementi|Debussy|Glinka|Godowsk|Granados|Grieg|Haydn|"
    "Liszt|Mendelssohn|Mozart|Muss?orgsk|Prokofiev|Rachmanin|Ravel|Schubert|Schumann|Scriabin|"
    "Sinding|Tchaikovsk|Czajkowsk"
)
EXCLUDED_PERFORMANCE_PREFIX = "Chopin_op10_no3"  # the only piece of Vienna 4x22 that the results are measured on
UNREADABLE_QUARTET = "sq8955300.mxl"  # Berg's Op. 3
KEYBOARDS, TRIO_INSTRUMENTS = {"piano", "forte", "cemba"}, {"violn", "organ"}
TRIO_SAMPLING_INTERVAL = 3  # one in this many of the scores for violins and organ is used
MIN_NOTE_COUNT = 100
MATCHED_NOTE_PATTERN = re.compile(r"(?m)^snote\(.*,([-\d.]+),[-\d.]+,\[.*\]\)-note\([^,]+,\d+,(\d+),")
MATCH_TICKS_PER_SECOND = 960


def read_openscore(directory):
    for path in sorted(directory.rglob("*.mxl"), key=lambda path: path.name):
        if path.name != UNREADABLE_QUARTET:
            notes, structure = musicxml_reader.parse_score(path.read_bytes(), str(path))
            yield Score(notes, replace(structure, musicxml=b""))


def read_chopin(directory):
    """Yield one edition of each movement whose opus number is not in EXCLUDED_CHOPIN_OPUSES."""
    path_by_movement = {}
    for path in sorted(directory.rglob("*.krn")):
        match = re.fullmatch(r"(\d{3})[^-]*-[^-]+-[A-Za-z]+(?:-(\d{3}))?", path.stem)
        if match and int(match[1]) not in EXCLUDED_CHOPIN_OPUSES:
            path_by_movement.setdefault((match[1], int(match[2] or 1)), path)
    for path in path_by_movement.values():
        yield from read_piano_score(path.read_text(errors="replace"), is_piano=True)


def read_polish_scores(directory):
    """Yield the keyboard music, and a sample of the 18th-century church music reduced to violins and organ."""
    for path in sorted(directory.rglob("*.krn")):
        text = path.read_text(errors="replace")
        if EXCLUDED_COMPOSER_PATTERN.search(" ".join(re.findall(r"(?m)^!!!(?:COM|COA|OTL|OPS).*", text))):
            continue
        instruments = set(re.findall(r"\*I([a-z]+)", text))
        if instruments & KEYBOARDS:
            yield from read_piano_score(text, is_piano=False)
        elif instruments >= TRIO_INSTRUMENTS and zlib.crc32(path.name.encode()) % TRIO_SAMPLING_INTERVAL == 0:
            for score, codes in read_valid_kern(text):
                staves = [staff for staff, code in enumerate(codes) if code in TRIO_INSTRUMENTS]
                yield select_staves(score, staves, range(len(staves)))


def read_piano_score(text, is_piano):
    """Yield the two bottom staves of `text` as one part, below any top staff, if `is_piano` or they are KEYBOARDS."""
    for score, codes in read_valid_kern(text):
        if len(codes) > 1 and (is_piano or set(codes[-2:]) <= KEYBOARDS):
            has_soloist = len(codes) > 2 and codes[0] not in KEYBOARDS
            staves = [0] * has_soloist + [len(codes) - 2, len(codes) - 1]
            yield select_staves(score, staves, [0] * has_soloist + [int(has_soloist)] * 2)


def read_valid_kern(text):
    """Yield the result of `read_kern`, unless `text` has inconsistent spines or fewer than two bars."""
    try:
        yield read_kern(text)
    except ValueError, IndexError:
        return


def select_staves(score, staves, parts):
    """Return `score` with only the ascending `staves`, renumbered from 0, and each in its element of `parts`."""
    notes = score.notes[np.isin(score.notes.staff, staves)]
    staff_indices = np.searchsorted(staves, notes.staff)
    return Score(notes.replace(staff=staff_indices, part=np.array(parts, int)[staff_indices]), score.structure)


def read_timing(path):
    """Return a `Score` without notes, whose `tempi` change at each onset of the performance in match file `path`."""
    text = path.read_text()
    numerator, denominator = map(int, re.search(r"timeSignature,(\d+)/(\d+)", text).groups())
    positions, ticks = np.array(MATCHED_NOTE_PATTERN.findall(text), float).T
    quarters = (positions + numerator) * 4 / denominator  # a pickup has negative positions
    unique_quarters = np.unique(quarters)
    seconds = np.array([np.median(ticks[quarters == quarter]) for quarter in unique_quarters]) / MATCH_TICKS_PER_SECOND
    tempi = np.c_[unique_quarters[:-1], 60 * np.diff(unique_quarters) / np.diff(seconds).clip(0.03)]
    bars = np.array([(0, 0, numerator, denominator, 0, 0)], BAR_DTYPE)
    return Score.from_records(np.zeros(0, SCORE_NOTE_DTYPE), ScoreStructure(bars, tempi))


def main(repositories_directory, output_directory):
    sources = {
        "Lieder": read_openscore,
        "StringQuartets": read_openscore,
        "humdrum-chopin-first-editions": read_chopin,
        "humdrum-polish-scores": read_polish_scores,
    }
    scores = []
    for name, read_scores in sources.items():
        new_scores = [s for s in read_scores(repositories_directory / name) if len(s.notes) >= MIN_NOTE_COUNT]
        print(f"{name}: {len(new_scores)} scores, {sum(len(score.notes) for score in new_scores)} notes", flush=True)
        scores += new_scores
    match_paths = sorted((repositories_directory / "vienna4x22").rglob("*.match"))
    scores += [read_timing(path) for path in match_paths if not path.name.startswith(EXCLUDED_PERFORMANCE_PREFIX)]
    Pack(musical_scores=scores).save(output_directory)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
