"""Official splits, public data sets in their own layouts, and lists of files. Each data set is a local mock."""

import json
import socket
import sys
from collections import defaultdict

import mirdata.core
import numpy as np
import pretty_midi
import pytest
import soundfile
from conftest import load_clips

import keras_notes as kn
from keras_notes.errors import InstallError, LabelError, OptionError, SkippedWarning
from keras_notes.formats import mirdata_tracks
from keras_notes.formats.labels import read_labelled_directory
from keras_notes.formats.recording_sources import find_evaluation_subset, find_training_subsets

MAESTRO_SPLITS = {60: "train", 61: "train", 62: "validation", 63: "test"}  # by the pitch of a piece's only note
MUSICNET_HEADER = "start_time,end_time,instrument,note,start_beat,end_beat,note_value"

pytestmark = pytest.mark.filterwarnings("ignore:using the official")


@pytest.fixture(autouse=True)
def fail_on_connection(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("unexpected connection"))


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    """Return a function that initializes a mirdata data set in `tmp_path`, with an index of the given files."""
    monkeypatch.setattr(mirdata.core.Index, "get_path", lambda self: str(tmp_path / ".index.json"))

    def create(name, paths_by_track):
        tracks = {
            track_id: {key: [path, ""] for key, path in paths.items()} for track_id, paths in paths_by_track.items()
        }
        (tmp_path / ".index.json").write_text(json.dumps({"version": "1", "tracks": tracks}))
        return mirdata.initialize(name, str(tmp_path))

    return create


def write_audio(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.zeros(16000), 16000)


def read_label_pitches(recordings):
    return sorted(pitch for recording in recordings for pitch in recording.read_labels().notes.pitch)


def list_dataset_pitches(dataset):
    return sorted(pitch for _, labels in dataset.as_numpy_iterator() for pitch in labels["notes"][:, 0, 2])


@pytest.fixture
def maestro(tmp_path, create_dataset):
    """Each piece has a note from 0.25 to 0.5 s, which the pedal sustains until 0.75 s."""
    rows = []
    for pitch, split in MAESTRO_SPLITS.items():
        stem = f"2018/MIDI-Unprocessed_Chamber{pitch}_MID--AUDIO_10_R3_2018_wav--1"
        write_audio(tmp_path / f"{stem}.wav")
        midi, piano = pretty_midi.PrettyMIDI(), pretty_midi.Instrument(0)
        piano.notes = [pretty_midi.Note(80, pitch, 0.25, 0.5)]
        piano.control_changes = [pretty_midi.ControlChange(64, 127, 0.3), pretty_midi.ControlChange(64, 0, 0.75)]
        midi.instruments.append(piano)
        midi.write(str(tmp_path / f"{stem}.midi"))
        rows.append({"split": split, "midi_filename": f"{stem}.midi", "audio_filename": f"{stem}.wav"})
    (tmp_path / "maestro-v2.0.0.json").write_text(json.dumps(rows))
    paths = [{"midi": row["midi_filename"], "audio": row["audio_filename"]} for row in rows]
    return create_dataset("maestro", {track["midi"].removesuffix(".midi"): track for track in paths})


@pytest.fixture
def guitarset(tmp_path, create_dataset):
    """Player N has two tracks, each with one note near the pitch 50 + N."""
    tracks = {}
    for player in range(6):
        for mode in ("comp", "solo"):
            track_id = f"0{player}_BN1-129-Eb_{mode}"
            write_audio(tmp_path / f"audio_mono-mic/{track_id}_mic.wav")
            notes = [{"time": 0.25, "duration": 0.5, "value": 50.2 + player}]
            strings = [
                {"namespace": "note_midi", "annotation_metadata": {"data_source": str(n)}, "data": notes * (n == 2)}
                for n in range(6)
            ]
            (tmp_path / f"{track_id}.jams").write_text(json.dumps({"annotations": strings}))
            tracks[track_id] = dict.fromkeys(("audio_hex", "audio_hex_cln", "audio_mix"))
            tracks[track_id] |= {"audio_mic": f"audio_mono-mic/{track_id}_mic.wav", "jams": f"{track_id}.jams"}
    return create_dataset("guitarset", tracks)


@pytest.fixture
def musicnet(tmp_path):
    for pitch, split in {60: "train", 61: "train", 63: "test"}.items():
        write_audio(tmp_path / f"{split}_data/17{pitch}.wav")
        (tmp_path / f"{split}_labels").mkdir(exist_ok=True)
        (tmp_path / f"{split}_labels/17{pitch}.csv").write_text(f"{MUSICNET_HEADER}\n11025,33075,1,{pitch},1,1,Half\n")
    return tmp_path


def test_maestro_test_pieces_stay_out_of_training_by_default(maestro, tmp_path):
    with pytest.warns(SkippedWarning, match=r"official training subset \(found 1 test, 2 training, 1 validation\)"):
        assert list_dataset_pitches(kn.data.from_folder(tmp_path, check_labels=False)) == [60, 61]
    assert list_dataset_pitches(kn.data.from_mirdata("maestro", tmp_path, check_labels=False)) == [60, 61]
    assert len(load_clips(tmp_path, check_labels=False)) == 2
    assert len(read_labelled_directory(tmp_path)) == 2  # as `prepare` calls it
    with pytest.warns(SkippedWarning, match="ignored validation_split=0.5"):
        datasets = kn.data.from_folder(tmp_path, check_labels=False, validation_split=0.5, subset="both")
    assert list(map(list_dataset_pitches, datasets)) == [[60, 61], [62]]


def test_maestro_has_same_subsets_and_labels_from_each_source(maestro, tmp_path):
    expected_pitches = {None: [60, 61], "training": [60, 61], "validation": [62], "test": [63], "all": [60, 61, 62, 63]}
    for source in (maestro, tmp_path, tmp_path / "2018", list(tmp_path.glob("2018/*"))):
        for subset, pitches in expected_pitches.items():
            assert list(map(read_label_pitches, find_training_subsets(source, subset))) == [pitches]
        (recording,) = find_evaluation_subset(source)
        assert recording.read_labels().notes.to_rows().tolist() == [pytest.approx([0.25, 0.75, 63, 80])]


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_maestro_needs_its_metadata_in_either_format(maestro, tmp_path, suffix):
    rows = json.loads((tmp_path / "maestro-v2.0.0.json").read_text())
    (tmp_path / "maestro-v2.0.0.json").unlink()
    with pytest.raises(LabelError, match="is from MAESTRO and may be a test piece"):
        find_training_subsets(tmp_path)
    with pytest.raises(LabelError, match="lacks the data set's metadata"):
        find_training_subsets(maestro)
    assert len(find_evaluation_subset(tmp_path)) == 4
    (tmp_path / f"maestro-v3.0.0.{suffix}").write_text("[1]")
    with pytest.raises(LabelError, match="maestro-v3.0.0.*midi_filename"):
        find_training_subsets(tmp_path)
    lines = [f'"Ballade, Op. 23",{row["split"]},{row["midi_filename"]}' for row in rows]
    columns = {name: {index: row[name] for index, row in enumerate(rows)} for name in rows[0]}
    text = json.dumps(columns) if suffix == "json" else "\n".join(["canonical_title,split,midi_filename", *lines])
    (tmp_path / f"maestro-v3.0.0.{suffix}").write_text(text)
    assert read_label_pitches(*find_training_subsets(tmp_path)) == [60, 61]


def test_musicnet_has_official_subsets_and_times_in_seconds(musicnet, tmp_path_factory):
    assert read_label_pitches(*find_training_subsets(musicnet)) == [60, 61]
    assert sorted(map(read_label_pitches, find_training_subsets(musicnet, "both", 0.5))) == [[60], [61]]
    with pytest.raises(OptionError, match="no validation subset"):
        find_training_subsets(musicnet, "validation", 0.5)
    with pytest.raises(LabelError, match=r"official training subset \(found 1 test\)"):
        find_training_subsets(musicnet / "test_data")
    assert read_label_pitches(find_evaluation_subset(musicnet / "train_data")) == [60, 61]
    estimates = tmp_path_factory.mktemp("estimates")
    kn.Notes([kn.Note(0.25, 0.75, 63)]).save(estimates / "1763.mid")
    assert kn.evaluate(musicnet, estimates=estimates)["note_offset_f1"] == 1


def test_guitarset_is_split_by_player_whichever_files_are_present(guitarset, tmp_path):
    assert read_label_pitches(*find_training_subsets(guitarset)) == sorted(2 * list(range(50, 56)))
    training, validation = map(list_dataset_pitches, kn.data.from_mirdata(guitarset, subset="both", check_labels=False))
    assert (len(training), len(validation), set(training) & set(validation)) == (8, 4, set())
    assert read_label_pitches(find_evaluation_subset(guitarset, "validation")) == validation
    for path in tmp_path.glob(f"audio_mono-mic/0{training[0] - 50:.0f}_*"):
        path.unlink()
    with pytest.warns(SkippedWarning, match="2 tracks lack their audio"):
        assert read_label_pitches(*find_training_subsets(guitarset, "training")) == training[2:]
    with pytest.raises(LabelError, match="no recording is in an official test subset"):
        find_evaluation_subset(guitarset, "test")


def test_mirdata_notes_and_contours_are_evaluated(tmp_path, tmp_path_factory, create_dataset):
    write_audio(tmp_path / "Audio/a.wav")
    (tmp_path / "vocadito_metadata.csv").write_text("track_id,singer_id,average_pitch,language\n1,S1,57,Spanish\n")
    (tmp_path / "f0.csv").write_text("".join(f"{n / 100},{225 * (n >= 50)}\n" for n in range(100)))
    (tmp_path / "notes.csv").write_text("0.5,225,0.25\n0.75,225,0.25\n")
    paths = {"audio": "Audio/a.wav", "f0": "f0.csv", "notesA1": "notes.csv", "notesA2": None, "lyrics": None}
    dataset, estimates = create_dataset("vocadito", {"1": paths}), tmp_path_factory.mktemp("estimates")
    assert read_label_pitches(find_evaluation_subset(dataset)) == [57.39, 57.39]
    contour = kn.Contour([(n / 100, 225) for n in range(50, 100)])
    kn.Notes([kn.Note(0.5, 0.75, 57), kn.Note(0.75, 1, 57)], contour).save(estimates / "a.notes.csv")
    metrics = kn.evaluate(dataset, estimates=estimates)
    assert (metrics["note_offset_f1"], metrics["overall"]) == (1, 1)


@pytest.mark.parametrize("name", sorted(set(mirdata_tracks.DATASETS) - {"dali", "jtd"}))  # those need more to load
def test_mirdata_tracks_have_declared_attributes(name):
    attributes, dataset = mirdata_tracks.DATASETS[name], mirdata.initialize(name, "nowhere")
    track_id, paths = "00_BN1-129-Eb_comp", defaultdict(lambda: ["a", ""])
    dataset._index = {"version": "1", "tracks": {track_id: paths}, "multitracks": {track_id: paths}}
    track = (dataset.multitrack if attributes.is_multitrack else dataset.track)(track_id)
    assert {value for value in attributes if isinstance(value, str)} <= set(dir(track))


def test_from_mirdata_names_what_is_missing_and_downloads_nothing(guitarset, tmp_path, monkeypatch):
    with pytest.raises(LabelError, match="all 12 tracks lack their audio"):
        kn.data.from_mirdata("guitarset", tmp_path / "elsewhere")
    (tmp_path / ".index.json").unlink()
    with pytest.raises(LabelError, match=r'mirdata.initialize\(.guitarset., .*\).download\(\["index"\]\)'):
        kn.data.from_mirdata("guitarset", tmp_path)
    with pytest.raises(OptionError, match="notes or contours .*maestro.* but got 'beatles'"):
        kn.data.from_mirdata("beatles")
    monkeypatch.setitem(sys.modules, "mirdata", None)
    with pytest.raises(InstallError, match=r"\.\[data\]"):
        kn.data.from_mirdata("guitarset", tmp_path)


def test_list_of_files_takes_recordings_and_pairs_in_any_order(tmp_path):
    for pitch in range(60, 64):
        write_audio(tmp_path / f"{pitch}.wav")
        kn.Notes([kn.Note(0, 1, pitch)]).save(tmp_path / f"{pitch}.mid")
    files = [str(tmp_path / "60.wav"), tmp_path / "61.wav", (tmp_path / "62.wav", tmp_path / "63.mid")]
    assert list_dataset_pitches(kn.data.from_folder(files, check_labels=False)) == [60, 61, 63]
    subsets = list(map(read_label_pitches, find_training_subsets(files, "both", 0.3)))
    assert list(map(read_label_pitches, find_training_subsets(files[::-1] + files, "both", 0.3))) == subsets
    with pytest.raises(LabelError, match="64.wav: no such"):
        find_evaluation_subset([*files, tmp_path / "64.wav"])
    with pytest.raises(LabelError, match="the list of 0 files contains no recording"):
        find_evaluation_subset([])


def test_recordings_that_share_label_file_stay_in_one_subset(tmp_path):
    for pitch in (60, 61):
        kn.Notes([kn.Note(0, 1, pitch)]).save(tmp_path / f"{pitch}.mid")
        for suffix in ("wav", "flac"):
            write_audio(tmp_path / f"{pitch}.{suffix}")
    assert sorted(map(read_label_pitches, find_training_subsets(tmp_path, "both", 0.25))) == [[60, 60], [61, 61]]
