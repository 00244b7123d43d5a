"""The rhythm model in Keras: its targets, fine-tuning and export."""

import numpy as np
import pytest
import soundfile

import keras_notes as kn
from keras_notes import models
from keras_notes.core.config import ModelConfig
from keras_notes.data.sources import create_clip_source
from keras_notes.errors import LabelError
from keras_notes.inference.rhythm import load_rhythm_graph
from keras_notes.models.rhythm_targets import PERIOD_CLASSES, RhythmTargets
from keras_notes.models.targets import complete_labels
from keras_notes.synthesis.pack import Pack

DILATIONS = {"onset_dilations": [], "dilations": [2], "look_ahead_dilations": [3]}
TINY_CONFIG = ModelConfig("tiny", "rhythm", architecture={"features": 8, "channels": 8, "units": 8, **DILATIONS})


def test_targets_peak_at_labels_and_mask_unknown_downbeats():
    beats = np.array([[(0.2, 2), (0.7, 1), (1.2, 2)], [(0.2, 2), (0.7, 2), (0, 0)]])
    labels = {"beats": beats, "drum_hits": np.array([[(0.4, 40, 127)], [(0.4, 56, 0)]])}
    targets = RhythmTargets(complete_labels(np.zeros((2, 32000)), labels), 100)
    values, weights = ({name: np.array(x) for name, x in table.items()} for table in (targets.values, targets.weights))
    assert [np.flatnonzero(row > 0.99).tolist() for row in values["beat"]] == [[10, 35, 60], [10, 35]]
    assert values["downbeat"][0, [10, 35, 60], 0].tolist() == [0, 1, 0]
    assert weights["downbeat"][0, 35] == pytest.approx(1) and not weights["downbeat"][1].any()
    assert PERIOD_CLASSES[values["period"][0, 20].argmax()] == pytest.approx(0.5, rel=0.03)
    assert np.argwhere(values["drums"] > 0.99).tolist() == [[0, 20, 1]]  # key 56, a cowbell, has no class
    assert values["drum_velocity"][0, 20].tolist() == pytest.approx([0, 1, 0, 0, 0])


@pytest.mark.full
def test_fit_on_beat_files_lowers_loss_and_exports_match_keras(tmp_path):
    generate_clip = create_clip_source("bands", Pack(), 4, seed=1)
    for index, clip in enumerate(map(generate_clip, range(2))):
        soundfile.write(tmp_path / f"{index}.wav", clip.audio, 16000)
        np.savetxt(tmp_path / f"{index}.beats.csv", clip.annotations.beats.to_rows(), "%.3f", ",")
    dataset, model = kn.data.from_folder(tmp_path, rhythm=True), models.build_model(TINY_CONFIG)
    model.recipe = kn.Recipe(seed=0)
    model.compile()
    initial_loss = model.evaluate(dataset, verbose=0, return_dict=True)["loss"]
    model.fit(dataset, epochs=10, verbose=0)
    assert model.evaluate(dataset, verbose=0, return_dict=True)["loss"] < initial_loss
    with pytest.raises(LabelError, match="rhythm=True"):
        model.fit(clip.audio[None], {"notes": np.array([[(0.1, 0.5, 60)]])}, verbose=0)

    kn.zoo.save(model, tmp_path / "tuned")
    model.export(tmp_path / "tuned.tflite")
    expected = model.apply_decision(model(clip.audio[None]))
    for path in ("tuned", "tuned.tflite"):
        frames, _ = load_rhythm_graph(tmp_path / path).run(clip.audio[:16000], None, 0.5)
        for name, output in frames.items():
            assert output == pytest.approx(np.array(expected[name])[0, :50], rel=1e-3, abs=1e-3)
