"""`Follower` and `compare`, and scores as labels."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pretty_midi
import pytest
import soundfile
from conftest import CLIPS_DIRECTORY, ODE_PATH, ROOT, load_clips
from test_musicxml import format_words

import keras_notes as kn
from keras_notes.cli import main
from keras_notes.errors import LabelError, OutputError
from keras_notes.following import comparison as comparison_module
from keras_notes.following.descriptions import list_findings

ODE_SCORE_PATH = ROOT / "examples/scores/ode_to_joy.musicxml"
SCALE_PITCHES = [60, 62, 64, 65, 67, 69, 71, 72, 74, 76, 77, 79]
# Sixteen bars of 3/4, as (quarter, pitch) rows: a melody in eighth notes and a bass line in quarter notes.
MELODY_ROWS = [
    (index / 2, SCALE_PITCHES[degree])
    for index, degree in enumerate(np.random.default_rng(0).integers(len(SCALE_PITCHES), size=96))
]
BASS_ROWS = [
    (index, SCALE_PITCHES[degree] - 24) for index, degree in enumerate(np.random.default_rng(1).integers(8, size=48))
]
PIECE_ROWS = sorted(MELODY_ROWS + BASS_ROWS)
# Six bars of four-part harmony in quarter notes.
CHORALE_PITCHES = {
    name: [SCALE_PITCHES[degree] + shift for degree in np.random.default_rng(seed).integers(7, size=24)]
    for seed, (name, shift) in enumerate({"Violin <i>": 12, "Clarinet": 0, "Saxophone": -12, "Bassoon": -24}.items())
}


@pytest.fixture(scope="module", params=["mid", "musicxml"])
def score_path(request, tmp_path_factory):
    # The bars are given, so that the score doesn't depend on the notation model's estimate.
    midi, directory = pretty_midi.PrettyMIDI(initial_tempo=120), tmp_path_factory.mktemp("score")
    midi.time_signature_changes.append(pretty_midi.TimeSignature(3, 4, 0))
    midi.instruments.append(pretty_midi.Instrument(0))
    midi.instruments[0].notes = [pretty_midi.Note(80, pitch, q / 2, q / 2 + 0.25) for q, pitch in PIECE_ROWS]
    midi.write(str(directory / "source.mid"))
    return kn.Notes.load(directory / "source.mid").save(directory / f"piece.{request.param}", title="<b>&")[0]


@pytest.fixture(scope="module")
def chorale_path(tmp_path_factory):
    notes = kn.Notes(
        kn.Note(quarter / 2, quarter / 2 + 0.5, pitch, part=name)
        for name, pitches in CHORALE_PITCHES.items()
        for quarter, pitch in enumerate(pitches)
    )
    path = tmp_path_factory.mktemp("chorale") / "chorale.mid"
    return notes.save(path, tempo=120, time_signature="4/4", first_downbeat=0, quantize=True)[0]


def perform_parts(*names):
    return perform_passages(sorted(row for name in names for row in enumerate(CHORALE_PITCHES[name])))[0]


def perform_rows(rows, get_time):
    return kn.Notes(kn.Note(get_time(quarter), get_time(quarter) + 0.2, pitch) for quarter, pitch in rows)


def perform_with_mistakes():
    """Return PIECE_ROWS with a missed note in each of bars 2 to 8, a wrong one in bar 10 and an extra one in bar 12."""
    rows = [
        (quarter, pitch + (quarter == 28.5))
        for quarter, pitch in MELODY_ROWS
        if quarter % 3 != 1.5 or not 3 < quarter < 24
    ]
    return perform_rows(sorted([*rows, *BASS_ROWS, (34.25, 90)]), lambda quarter: 1 + quarter / 2)


def select_bars(rows, first_bar, last_bar):
    return [row for row in rows if 3 * (first_bar - 1) <= row[0] < 3 * last_bar]


def perform_passages(*passages, seconds_per_quarter=0.7, timing_sigma=0.08):
    """Return the notes of `passages`, separated by 2 s pauses, and each note's score position in quarter notes."""
    rng, time, notes_and_quarters = np.random.default_rng(2), 1.0, []
    for rows in passages:
        for (quarter, pitch), (previous_quarter, _) in zip(rows, [rows[0], *rows], strict=False):
            time += (quarter - previous_quarter) * seconds_per_quarter * rng.lognormal(0, timing_sigma) + rng.uniform(
                0, 0.01
            )
            notes_and_quarters.append((kn.Note(time, time + 0.2, pitch), quarter))
        time += 2
    return kn.Notes(note for note, _ in notes_and_quarters), np.array([quarter for _, quarter in notes_and_quarters])


def follow_score(score_path, notes):
    follower = kn.Follower(score_path)
    assert follower.push([]) is None
    return [follower.push([kn.Event("note_on", note.onset, note.pitch, 64, 1.0)]) for note in notes]


def test_follower_reports_position_bar_beat_and_tempo(score_path):
    notes, quarters = perform_passages(PIECE_ROWS)
    positions = follow_score(score_path, notes)
    assert [position.quarter for position in positions] == quarters.tolist()
    assert (positions[-1].bar, positions[-1].beat) == (16, 3.5)
    assert positions[-1].tempo == pytest.approx(60 / 0.7, rel=0.15)


@pytest.mark.parametrize(
    "bar_ranges", [[(1, 8), (3, 16)], [(1, 4), (11, 16)], [(9, 16)]], ids=["back", "skip", "middle"]
)
def test_follower_recovers_after_jump(score_path, bar_ranges):
    notes, quarters = perform_passages(*(select_bars(PIECE_ROWS, *bar_range) for bar_range in bar_ranges))
    assert (
        np.count_nonzero([position and position.quarter for position in follow_score(score_path, notes)] != quarters)
        <= 6
    )


def test_follower_and_compare_handle_one_hand_pauses_and_repeated_bars(score_path):
    passages = [select_bars(MELODY_ROWS, *bar_range) for bar_range in ((1, 4), (4, 7), (8, 10), (9, 16))]
    notes, quarters = perform_passages(*passages, seconds_per_quarter=1.6, timing_sigma=0.3)
    assert np.mean([position.quarter for position in follow_score(score_path, notes)] == quarters) > 0.85
    comparison = kn.compare(notes, score_path)
    assert comparison.counts()["right"] >= len(notes) - 2
    assert sum(note.status == "missed" and note.pitch >= 60 for note in comparison.notes) <= 2


def test_follower_tracks_repeat_sign_without_delay(tmp_path):
    repeat_barline = '<barline location="right"><repeat direction="backward"/></barline></measure>'
    first_measure, *measures = ODE_SCORE_PATH.read_text().split("</measure>")
    (tmp_path / "a.musicxml").write_text(
        f"{first_measure}</measure>{measures[0]}{repeat_barline}{'</measure>'.join(measures[1:])}"
    )
    rows = [(note.onset * 2, note.pitch) for note in kn.Notes.load(ODE_SCORE_PATH)]
    for performance_rows in (rows, rows[:8] + [(quarter + 8, pitch) for quarter, pitch in rows]):
        positions = follow_score(tmp_path / "a.musicxml", perform_passages(performance_rows)[0])
        assert [position.quarter for position in positions[-13:]] == [quarter for quarter, _ in rows[2:]]


def test_compare_classifies_errors_and_writes_reports(score_path, tmp_path, capsys):
    wrong_row, missed_row = (10.5, dict(MELODY_ROWS)[10.5]), (20, dict(BASS_ROWS)[20])
    performance_rows = [
        (quarter, pitch + ((quarter, pitch) == wrong_row))
        for quarter, pitch in PIECE_ROWS
        if (quarter, pitch) != missed_row
    ]
    perform_passages(sorted([*performance_rows, (30.25, 90)]))[0].save(tmp_path / "take.mid")
    assert main(["compare", str(tmp_path / "take.mid"), str(score_path)]) == 0
    json_report = json.loads(capsys.readouterr().out)
    note_errors = [
        (note["status"], note["pitch"], note["bar"], note.get("played"), "onset" in note)
        for note in json_report["notes"]
        if note["status"] != "right"
    ]
    assert note_errors == [
        ("wrong", wrong_row[1], 4, wrong_row[1] + 1, True),
        ("missed", missed_row[1], 7, None, False),
        ("extra", 90, 11, None, True),
    ]

    comparison = kn.compare(tmp_path / "take.mid", score_path)
    html = comparison.save(tmp_path / "lesson.html")[0].read_text()
    assert all(
        fragment in html for fragment in ("Bar 4: ", "Bar 7: ", "<polyline", 'color="#D11A00"', 'color="#2159D1"')
    )
    assert "<b>&" not in html
    assert len(kn.Notes.load(*comparison.save(tmp_path / "take.notes.csv"))) == len(PIECE_ROWS)
    with pytest.raises(OutputError, match="also an input"):
        kn.compare(tmp_path / "take.notes.csv", score_path).save(tmp_path / "take.notes.csv")


def test_transposed_or_different_piece_and_score_without_bars_are_rejected(score_path):
    with pytest.raises(LabelError, match="transposed 3 semitones down"):
        kn.compare(perform_passages(PIECE_ROWS)[0].transpose(-3), score_path)
    other_rows = [
        (index / 2, SCALE_PITCHES[degree])
        for index, degree in enumerate(np.random.default_rng(5).integers(len(SCALE_PITCHES), size=96))
    ]
    with pytest.raises(LabelError, match="another piece"):
        kn.compare(perform_passages(other_rows)[0], score_path)
    with pytest.raises(LabelError, match="has no bars"):
        kn.Follower(ODE_PATH.with_suffix(".notes.csv"))


def test_listen_and_robot_example_follow_score_without_tensorflow(ode_samples):
    pcm = (ode_samples * 32767).astype("<i2").tobytes()
    code = "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'music21', 'scipy']))\n"
    code += "from keras_notes.cli import main; sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        code,
        "listen",
        "--stdin",
        "--sample-rate=16000",
        "--model=piano",
        "--follow",
        ODE_SCORE_PATH,
    ]
    lines = list(
        map(json.loads, subprocess.run(command, input=pcm, capture_output=True, check=True).stdout.splitlines())
    )
    last_position = [line for line in lines if line["kind"] == "position"][-1]
    assert (last_position["quarter"], last_position["bar"], last_position["beat"]) == (14, 4, 3) and last_position[
        "tempo"
    ] == pytest.approx(166, rel=0.1)
    page_turn_command = [sys.executable, ROOT / "examples/robot/turn_pages.py", ODE_SCORE_PATH, "3"]
    assert (
        subprocess.run(page_turn_command, input=pcm, capture_output=True, check=True).stdout.split()
        == b"turn to page 2".split()
    )


def test_score_is_aligned_as_labels_and_unmatched_audio_is_muted(tmp_path, ode_samples, ode_labels):
    unmatched_samples = soundfile.read(CLIPS_DIRECTORY / "arpeggio.flac", dtype="float32")[0]
    soundfile.write(tmp_path / "take.wav", np.r_[ode_samples, ode_samples, unmatched_samples, ode_samples], 16000)
    shutil.copy(ODE_SCORE_PATH, tmp_path / "take.score.musicxml")
    (clip,) = load_clips(tmp_path)
    assert clip.annotations.notes.onset[:15] == pytest.approx([note.onset for note in ode_labels], abs=0.03)
    midpoint_index = 2 * len(ode_samples) + len(unmatched_samples) // 2
    assert not clip.annotations.has_ends and not clip.audio[midpoint_index - 8000 : midpoint_index + 8000].any()
    assert Counter(abs(clip.annotations.notes.onset - midpoint_index / 16000) < 0.5)[True] == 0
    with pytest.raises(LabelError, match="only scores"):
        kn.evaluate(tmp_path)


def test_dotted_pairs_and_a_pause_are_timing_mistakes(score_path):
    notes = perform_rows(PIECE_ROWS, lambda quarter: 0.6 * (quarter + quarter % 1 / 2) + 3 * (quarter >= 25))
    comparison = kn.compare(notes, score_path)
    assert comparison.counts() == {"right": len(PIECE_ROWS), "wrong": 0, "missed": 0, "extra": 0}
    expected_errors = [5 if quarter == 25 else quarter % 1 / 2 for quarter, _ in PIECE_ROWS]
    assert [note.timing_error for note in comparison.notes] == pytest.approx(expected_errors, abs=0.01)
    assert dict(list_findings(comparison))["rhythm"] == "48 notes late, paused 3.0 s in bar 9"
    assert comparison.hardest_bars(1) == [(9, 4)] and len(comparison.hardest_bars(None)) == 16


def test_gradual_tempo_change_is_no_mistake_and_a_late_note_is_one(score_path):
    notes = perform_rows(
        PIECE_ROWS, lambda quarter: 0.4 * quarter + 0.005 * quarter**2 + {20: 0.15, 2.5: 0.08}.get(quarter, 0)
    )
    comparison = kn.compare(notes, score_path)
    assert {(note.quarter, note.timing) for note in comparison.notes if note.timing} == {(20, "late")}
    assert comparison.hardest_bars() == [(7, 1)]


def test_unison_in_a_note_file_is_no_extra_note():
    notes = kn.Notes.load(ODE_SCORE_PATH)
    assert repr(kn.compare(kn.Notes([*notes, notes[4]]), ODE_SCORE_PATH)) == "<15 right, 0 wrong, 0 missed, 0 extra>"


def test_fermata_is_no_pause(tmp_path):
    *first_notes, last_notes = ODE_SCORE_PATH.read_text().split("</note>", 8)
    fermata_xml = "<notations><fermata/></notations></note>"
    (tmp_path / "a.musicxml").write_text("</note>".join(first_notes) + fermata_xml + last_notes)
    rows = [(note.onset * 2, note.pitch) for note in kn.Notes.load(ODE_SCORE_PATH)]
    notes = perform_rows(rows, lambda quarter: quarter / 2 + 2 * (quarter >= 8))
    assert kn.compare(notes, ODE_SCORE_PATH).hardest_bars() == [(3, 1)]
    assert kn.compare(notes, tmp_path / "a.musicxml").hardest_bars() == []


def test_swung_eighths_are_in_time_under_a_swing_mark(tmp_path):
    rows = [(index / 2, 60 + index * 5 % 13) for index in range(32)]
    straight_notes = kn.Notes(kn.Note(quarter / 2, quarter / 2 + 0.25, pitch) for quarter, pitch in rows)
    (path,) = straight_notes.save(tmp_path / "a.musicxml", beats=np.arange(17) / 2, time_signature="4/4")
    swung_notes = perform_rows(rows, lambda quarter: (quarter + quarter % 1 / 3) / 2)
    assert len(kn.compare(swung_notes, path).hardest_bars()) == 4
    path.write_text(path.read_text().replace("</attributes>", f"</attributes>{format_words('Swing')}", 1))
    assert kn.compare(swung_notes, path).hardest_bars() == kn.compare(straight_notes, path).hardest_bars() == []


def test_intonation_is_judged_relative_to_the_overall_tuning():
    cents = [-35] * 15
    cents[2], cents[9] = 5, -80  # the second is nearer to the key below
    pitches = [note.pitch + offset / 100 for note, offset in zip(kn.Notes.load(ODE_SCORE_PATH), cents, strict=True)]
    notes = kn.Notes(
        replace(note, pitch=round(pitch), frequency=440 * 2 ** ((pitch - 69) / 12))
        for note, pitch in zip(kn.Notes.load(ODE_SCORE_PATH), pitches, strict=True)
    )
    comparison = kn.compare(notes, ODE_SCORE_PATH)
    assert comparison.counts()["right"] == 15 and [note.cents for note in comparison.notes] == cents
    assert [(n.quarter, n.intonation) for n in comparison.notes if n.intonation] == [(2, "sharp"), (9, "flat")]
    assert dict(list_findings(comparison))["tuning"].startswith("35 cents flat overall")
    assert kn.compare(kn.Notes.load(ODE_SCORE_PATH), ODE_SCORE_PATH).tuning_cents is None


def test_flat_recording_of_one_part_gets_a_model_that_measures_cents(chorale_path, tmp_path):
    times = np.arange(8000) / 16000
    envelope = np.minimum(np.minimum(times, 0.45 - times) / 0.06, 1).clip(0)
    frequencies_hz = 440 * 2 ** ((np.array(CHORALE_PITCHES["Violin <i>"][:12]) - 69.35) / 12)
    tones = [envelope * sum(np.sin(2 * np.pi * k * hz * times) / k for k in range(1, 6)) for hz in frequencies_hz]
    comparison = kn.compare(0.2 * np.concatenate([0 * times, *tones]), chorale_path, sample_rate=16000)
    report = json.loads(comparison.save(tmp_path / "a.json")[0].read_text())
    assert (report["part"], report["bars"], comparison.counts()["right"]) == ("Violin <i>", [[1, 3]], 12)
    assert report["tuning_cents"] == pytest.approx(-35, abs=3)
    assert [note["cents"] for note in report["notes"]] == pytest.approx([-35] * 12, abs=8)
    assert max(abs(note["timing_error"]) for note in report["notes"]) < 0.15
    page = comparison.save(tmp_path / "a.html")[0].read_text()
    assert "<h2>Intonation</h2>" in page and "Violin &lt;i&gt;" in page and "<i>" not in page


@pytest.mark.parametrize("names", [["Clarinet"], ["Clarinet", "Bassoon"], list(CHORALE_PITCHES)], ids=len)
def test_compare_detects_the_parts_that_were_played(chorale_path, names):
    comparison = kn.compare(perform_parts(*names), chorale_path)
    assert comparison.counts() == {"right": 24 * len(names), "wrong": 0, "missed": 0, "extra": 0}
    assert comparison.part == (" and ".join(names) if len(names) < 4 else None)


@pytest.mark.parametrize("part, transposition", [(None, 0), (None, -12), ("saxophone", 0)])
def test_follower_detects_part_and_octave(chorale_path, part, transposition):
    follower, notes = kn.Follower(chorale_path, part=part), perform_parts("Saxophone").transpose(transposition)
    quarters = [(p := follower.push([kn.Event("note_on", n.onset, n.pitch, 64, 1.0)])) and p.quarter for n in notes]
    assert quarters[5:] == list(range(5, 24))
    assert (follower.part, follower.transposition) == (None if part else "Saxophone", transposition)


def test_performance_an_octave_lower_is_compared_and_labelled_as_it_sounds(score_path):
    notes = perform_with_mistakes().transpose(-12)
    comparison = kn.compare(notes, score_path)
    assert comparison.counts() == {"right": len(PIECE_ROWS) - 8, "wrong": 1, "missed": 7, "extra": 1}
    assert dict(list_findings(comparison))["octave"] == "an octave below the score"
    assert [note.pitch for note in comparison.labels()] == [note.pitch for note in notes]


@pytest.mark.parametrize(
    "quarter_ranges, bars, expected_bars, missed_count",
    [
        ([(0, 11)], None, [(1, 4)], 0),
        ([(3, 12)], None, [(2, 4)], 0),
        ([(0, 12), (30, 42)], None, [(1, 4), (11, 14)], 0),
        ([(0, 47.5)], None, [(1, 16)], 1),
        ([(0, 12)], (1, 16), [(1, 4)], 108),
    ],
)
def test_only_played_bars_count_unless_bars_are_given(score_path, quarter_ranges, bars, expected_bars, missed_count):
    passages = [[row for row in PIECE_ROWS if start <= row[0] < end] for start, end in quarter_ranges]
    comparison = kn.compare(perform_passages(*passages)[0], score_path, bars=bars)
    assert (comparison.bars, comparison.counts()["missed"]) == (expected_bars, missed_count)


def test_model_errors_are_not_the_performers_mistakes(score_path, monkeypatch):
    rows, times = [row for row in PIECE_ROWS if row[0] not in (6.5, 30.5)], np.arange(0, 26, 0.02)
    detections = [kn.Note(1 + quarter / 2, 1.2 + quarter / 2, pitch, confidence=0.9) for quarter, pitch in rows]
    melody_pitches = dict(MELODY_ROWS)
    for quarter, interval in ((12.5, 12), (18.5, 1)):  # an overtone, and a slip onto the next key
        detections.append(kn.Note(1 + quarter / 2, 1.2 + quarter / 2, melody_pitches[quarter] + interval, None, 0.7))
    onset = np.zeros((len(times), 88))
    onset[np.searchsorted(times, 1 + 6.5 / 2), melody_pitches[6.5] - 21] = 0.025
    transcription = kn.Notes(detections), kn.Probabilities(times, np.arange(21, 109), onset, onset)
    monkeypatch.setattr(comparison_module, "transcribe_performance", lambda *arguments: transcription)

    def list_errors():
        notes = kn.compare(np.zeros(16000), score_path, sample_rate=16000).notes
        return [(note.status, note.quarter) for note in notes if note.status != "right"]

    assert list_errors() == [("missed", 6.5), ("missed", 30.5), ("extra", 18.5)]
    # Where the model only nearly detects other notes, weaker evidence is enough.
    transcription = kn.Notes(note for note in detections if note.onset != 1 + 9.5 / 2), transcription[1]
    onset[np.searchsorted(times, 1 + 9.5 / 2), melody_pitches[9.5] - 21] = 0.2
    assert list_errors() == [("missed", 30.5), ("extra", 18.5)]


def test_compare_command_takes_several_performances_or_a_directory(chorale_path, tmp_path, capsys):
    directory = tmp_path / "class"
    for name, part in (("ann/take.mid", "Clarinet"), ("bob/take.mid", "Bassoon")):
        perform_parts(part).save(directory / name, fixed_tempo=120)
    paths, score = sorted(map(str, directory.rglob("*.mid"))), shutil.copy(chorale_path, str(directory))
    assert main(["compare", str(directory), score]) == 0
    reports = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(r["performance"], r["part"]) for r in reports] == [(paths[0], "Clarinet"), (paths[1], "Bassoon")]

    output_directory = tmp_path / "reports"
    arguments = [
        "compare",
        str(tmp_path / "absent.mid"),
        *paths,
        score,
        "--format=json",
        f"--out-dir={output_directory}",
    ]
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert "absent.mid" in output.err and output.out.count("24 right") == 2 and "  part: Bassoon" in output.out
    assert sorted(path.parent.name for path in output_directory.rglob("*.json")) == ["ann", "bob"]
    assert main(arguments) == 1 and capsys.readouterr().err.count("already exists") == 2
    assert main(["compare", *paths, score, "-o", str(tmp_path / "a.html")]) == 1
    assert "--out-dir" in capsys.readouterr().err


def test_page_lists_every_bar_and_gives_each_mistake_a_shape(score_path, tmp_path):
    page = kn.compare(perform_with_mistakes(), score_path).save(tmp_path / "a.html")[0].read_text()
    assert re.findall(r"Bar (\d+): ", page) == ["10", "2", "3", "4", "5", "6", "7", "8", "12"]
    assert Counter(re.findall(r'class="mark (\w+)"', page)) == {"missed": 14, "wrong": 2, "extra": 2}  # in two widths
    assert "F#6 extra" in page and page.count(">F#6</text>") == 2
    element_ids = re.findall(r' id="([^"]+)"', page)
    assert len(element_ids) == len(set(element_ids)) and set(re.findall(r'href="#([^"]+)"', page)) <= set(element_ids)


@pytest.mark.full
def test_page_is_legible_and_plays_from_a_bar_in_a_browser(chorale_path, tmp_path):
    from playwright.sync_api import sync_playwright

    notes = perform_rows(enumerate(CHORALE_PITCHES["Violin <i>"]), lambda quarter: 1 + quarter + 2 * (quarter >= 17))
    (path,) = kn.compare(notes, chorale_path).save(tmp_path / "a.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        page.goto(path.as_uri())
        for width, selector, bar, time in ((1200, ".bar", 3, 9), (340, ".bar", 2, 5), (340, "button", 5, 17)):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator(".notehead:visible").first.evaluate("e => e.firstElementChild.getScreenCTM().a") > 0.025
            page.evaluate("player.playbackRate = 0.0625")
            page.locator(f'{selector}[aria-label="Play from bar {bar}"]:visible').click()
            page.locator(f'.current[aria-label="Play from bar {bar}"]:visible').wait_for()
            assert page.evaluate("[player.currentTime, player.paused]") == [pytest.approx(time, abs=0.5), False]
