"""The checks that `kn.evaluate` makes, and its metrics for contours that omit rows."""

import shutil

import numpy as np
import pytest
import soundfile
from conftest import MODEL_NAME, ODE_PATH

import keras_notes as kn
from keras_notes.errors import LabelError, LabelWarning

TIMES = np.arange(400) / 100
FULL_ROWS = np.c_[TIMES, 220 * (((TIMES >= 0.5) & (TIMES < 1.5)) | ((TIMES >= 2) & (TIMES < 3)))]  # half are voiced
VOICED_ROWS = FULL_ROWS[FULL_ROWS[:, 1] > 0]


@pytest.fixture(autouse=True)
def create_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("takes", "estimates"):
        (tmp_path / name).mkdir()


def write_contours(name, reference_rows, estimated_rows):
    soundfile.write(f"takes/{name}.wav", np.zeros(4 * 8000), 8000)
    kn.Contour(reference_rows).save(f"takes/{name}.f0.csv")
    if estimated_rows is not None:
        kn.Contour(estimated_rows).save(f"estimates/{name}.f0.csv")


@pytest.mark.parametrize(
    ("reference_rows", "estimated_rows", "expected_overall"),
    [
        (VOICED_ROWS, VOICED_ROWS, 1),
        (VOICED_ROWS, FULL_ROWS, 1),
        (FULL_ROWS, VOICED_ROWS, 1),
        (VOICED_ROWS, VOICED_ROWS[:100], 0.75),  # stops after the first note
        (FULL_ROWS, FULL_ROWS[:100], 0.625),  # stops within the first note
        (VOICED_ROWS[:100], VOICED_ROWS, 0.75),  # has a false note after the reference's last row
        (VOICED_ROWS, np.c_[np.arange(4000) / 100, np.zeros(4000)], 0.5),  # goes on after the recording
        (VOICED_ROWS, [], 0.5),
        ([], VOICED_ROWS, 0.5),
    ],
)
def test_omitted_contour_rows_count_as_unvoiced_over_whole_recording(reference_rows, estimated_rows, expected_overall):
    write_contours("a", reference_rows, estimated_rows)
    assert kn.evaluate("takes", estimates="estimates", check_labels=False)["overall"] == expected_overall


def test_estimate_without_contour_counts_as_unvoiced():
    write_contours("a", VOICED_ROWS, None)
    kn.Notes([kn.Note(0.5, 1.5, 57)]).save("estimates/a.mid")
    with pytest.raises(LabelError, match="only contours, but estimates has none"):
        kn.evaluate("takes", estimates="estimates")
    write_contours("b", VOICED_ROWS, VOICED_ROWS)
    assert kn.evaluate("takes", estimates="estimates", check_labels=False)["raw_pitch"] == 0.5


def test_recordings_with_same_stem_have_separate_estimates():
    write_contours("a", VOICED_ROWS, None)
    soundfile.write("takes/a.flac", np.zeros(4 * 8000), 8000)
    kn.Contour(VOICED_ROWS).save("estimates/a.wav.f0.csv")
    kn.Contour(VOICED_ROWS[:100]).save("estimates/a.flac.f0.csv")
    assert kn.evaluate("takes", estimates="estimates", check_labels=False)["raw_pitch"] == 0.75


def test_times_in_other_unit_are_rejected(ode_labels):
    shutil.copy(ODE_PATH, "takes/a.flac")
    notes_in_ms = kn.Notes([kn.Note(500, 900, 64)])
    notes_in_ms.save("takes/a.notes.csv")
    ode_labels.save("estimates/a.notes.csv")
    for options in ({"model": MODEL_NAME}, {"estimates": "estimates"}):
        with pytest.raises(LabelError, match="its labels have a note at 500.00 s"):
            kn.evaluate("takes", **options)
    ode_labels.save("takes/a.notes.csv")
    notes_in_ms.save("estimates/a.notes.csv")
    with pytest.raises(LabelError, match="its estimate has a note at 500.00 s"):
        kn.evaluate("takes", estimates="estimates")


@pytest.mark.filterwarnings("error::keras_notes.errors.LabelWarning")
def test_misaligned_labels_are_reported_but_misaligned_estimates_are_not(ode_labels):
    shutil.copy(ODE_PATH, "takes/a.flac")
    ode_labels.save("takes/a.mid")
    ode_labels.transpose(2).save("estimates/a.mid")
    assert kn.evaluate(["takes/a.flac"], estimates="estimates")["note_f1"] == 0
    files = [("takes/a.flac", "estimates/a.mid")]
    with pytest.warns(LabelWarning, match="a.flac: .*2 semitones above"):
        kn.evaluate(files, MODEL_NAME)
    assert kn.evaluate(files, MODEL_NAME, check_labels=False)["note_f1"] == 0
