"""Reproduce the experiment of Liu, Shao and Wu (2017): print its Table 1, and plot its Figures 8, 9 and 10.

usage: python examples/papers/melody.py DATA OUT_DIR [--pretrained] [--models NAME...] [--steps N]

DATA is an output directory of `keras-notes prepare --karaoke`, a directory of such karaoke recordings, or one with
MedleyDB's layout. Trained models are saved in OUT_DIR, and rerunning the command resumes training.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import keras
import librosa
import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from keras_notes import Contour, audio, zoo
from keras_notes.core import registry
from keras_notes.core.annotations import Annotations
from keras_notes.core.config import ModelConfig
from keras_notes.core.constants import SAMPLE_RATE
from keras_notes.core.contour import FrameContour, count_frames, hz_to_midi
from keras_notes.models import classifier
from keras_notes.synthesis import paper_clips, recordings
from keras_notes.synthesis.pack import INDEX_FILE, Pack, Recording
from keras_notes.training import train

PAPER_RESULTS = {  # accuracy in percent on the training, validation and test sets
    "cnn_cqt": "83.8 / 75.7 / 66.3",
    "cnn_mel": "84.0 / 76.5 / 68.6",
    "cnn_stacked": "85.9 / 75.6 / 67.1",
    "cnn_early": "87.6 / 77.1 / 67.9",
    "cnn_late": "86.6 / 77.2 / 68.3",
    "cnn_averaged": "84.5 / 77.4 / 68.6",
    "cnn_lstm": "- / - / 55",
}
HOP_SAMPLES = classifier.HOP
SEGMENT_SAMPLES = 200 * HOP_SAMPLES
MAX_SEGMENT_COUNT = 60  # evaluated per split


def read_songs(directory):
    if (directory / INDEX_FILE).exists():
        return Pack.load(directory, "voices").songs
    if annotation_paths := sorted(directory.rglob("*_MELODY2.csv")) or sorted(directory.rglob("*_MELODY1.csv")):
        mix_paths = {path.stem.removesuffix("_MIX"): path for path in audio.find_recordings(directory)}
        annotations_by_song = {
            path.stem.rpartition("_")[0]: path for path in annotation_paths if not path.name.startswith(".")
        }
        return [
            read_medleydb_song(mix_paths[name], path) for name, path in annotations_by_song.items() if name in mix_paths
        ]
    return [recordings.read_karaoke(path) for path in audio.find_recordings(directory)]


def read_medleydb_song(mix_path, annotation_path):
    """Load a MedleyDB song as a `Recording`, with the mix as the vocal track and the artist as the singer."""
    samples = audio.read_samples(mix_path, SAMPLE_RATE)
    contour = FrameContour(Contour.load(annotation_path).to_frames(count_frames(len(samples))))
    vocal_track = (samples * (32000 / max(abs(samples).max(), 1e-9))).astype(np.int16)
    return Recording(mix_path.stem.split("_")[0], np.c_[0 * vocal_track, vocal_track], Annotations(contour=contour))


def sample_segments(songs):
    """Return the waveforms and frame classes of random segments of `songs`. Padding frames have class -1."""
    segment_starts = [(song, start) for song in songs for start in range(0, len(song.tracks), SEGMENT_SAMPLES)]
    waveforms, classes = [], []
    for index in np.random.default_rng(0).permutation(len(segment_starts))[:MAX_SEGMENT_COUNT]:
        song, start = segment_starts[index]
        waveforms.append(
            librosa.util.fix_length(
                song.tracks[start : start + SEGMENT_SAMPLES, 1] / np.float32(2**15), size=SEGMENT_SAMPLES
            )
        )
        sample_indices = np.arange(start, start + SEGMENT_SAMPLES, HOP_SAMPLES)
        reference_classes = pitches_to_classes(song.annotations.contour.pitches_at(sample_indices / SAMPLE_RATE))
        classes.append(np.where(sample_indices < len(song.tracks), reference_classes, -1))
    return np.array(waveforms), np.array(classes)


def pitches_to_classes(pitches):
    return np.clip(np.round(pitches) - classifier.CLASS_PITCH_OFFSET, 0, classifier.CLASS_COUNT - 1).astype(int)


def format_accuracy(is_correct, reference):
    return f"{100 * is_correct[reference >= 0].mean():.1f}"


def load_or_train_model(name):
    if arguments.pretrained:
        return zoo.load(name)
    config = ModelConfig.load(registry.locate_model(name) / registry.CONFIG_FILE)
    training_config = replace(config.training, steps_per_epoch=arguments.steps or config.training.steps_per_epoch)
    source_names = (
        [training_config.start_from]
        if isinstance(training_config.start_from, str)
        else training_config.start_from or []
    )
    for source_name in source_names:
        load_or_train_model(source_name)
    source_paths = [str(arguments.out / source_name) for source_name in source_names]
    config = replace(config, training=replace(training_config, start_from=source_paths))
    is_trained = (arguments.out / name / registry.WEIGHTS_FILE).exists()
    return (
        zoo.load(arguments.out / name)
        if is_trained
        else train.train_model(config, arguments.out / name, Pack(songs=songs))
    )


def predict_with_piptrack(waveform):
    frequencies_hz, magnitudes = librosa.piptrack(y=waveform, sr=SAMPLE_RATE, hop_length=HOP_SAMPLES)
    peak_frequencies_hz = frequencies_hz[magnitudes.argmax(axis=0), np.arange(magnitudes.shape[1])]
    return pitches_to_classes(hz_to_midi(peak_frequencies_hz))[: SEGMENT_SAMPLES // HOP_SAMPLES]


def plot_figures(model, predictions):
    waveforms, reference = splits["test"]
    is_valid = reference >= 0
    figure = Figure((15, 4.4), layout="constrained")
    confusion_axes, histogram_axes, embedding_axes = figure.subplots(1, 3)
    bin_edges = np.arange(classifier.CLASS_COUNT + 1) - 0.5
    confusion_axes.hist2d(predictions[is_valid], reference[is_valid], bin_edges, norm="log", cmin=1)
    confusion_axes.set(title=f"{model.name} on the test singers", xlabel="predicted class", ylabel="true class")
    for split in ("training", "test"):
        histogram_axes.hist(splits[split][1].ravel(), bin_edges, alpha=0.6, label=split, log=True)
    histogram_axes.set(title="Frames in each class; 0 is silence", xlabel="class")
    histogram_axes.legend()

    cnn = next(layer for layer in model.network.layers if layer.name.endswith("_cnn"))
    features = keras.Model(model.network.input, cnn._inbound_nodes[-1].input_tensors[0]).predict(
        waveforms[:12], verbose=0
    )
    for layer in cnn.layers[: cnn.layers.index(cnn.get_layer("features")) + 1]:
        features = layer(features)
    features = keras.ops.convert_to_numpy(features)[is_valid[:12]]
    embeddings = TSNE(random_state=0).fit_transform(PCA(50, random_state=0).fit_transform(features))
    classes = reference[:12][is_valid[:12]]
    embedding_axes.scatter(*embeddings[classes == 0].T, 4, "lightgrey")
    figure.colorbar(
        embedding_axes.scatter(*embeddings[classes > 0].T, 4, classes[classes > 0], cmap="turbo"), label="class"
    )
    embedding_axes.set(title="The last convolution, by PCA and t-SNE", xticks=[], yticks=[])
    figure.savefig(arguments.out / "figures.png", dpi=75)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--pretrained", action="store_true", help="score the zoo's models, and train none")
parser.add_argument("--models", nargs="+", choices=PAPER_RESULTS, default=list(PAPER_RESULTS), metavar="NAME")
parser.add_argument("--steps", type=int, help="in each epoch")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

songs = read_songs(arguments.data)
splits = {split: sample_segments(split_songs) for split, split_songs in paper_clips.split_by_singer(songs).items()}
rows, times = [], np.arange(SEGMENT_SAMPLES // HOP_SAMPLES) * HOP_SAMPLES / SAMPLE_RATE
for name in arguments.models:
    model, top_1_accuracies, top_5_accuracies, tracking_accuracies = load_or_train_model(name), [], [], []
    for waveforms, reference in splits.values():
        outputs = model.predict(waveforms, batch_size=6, verbose=0)
        ranked_classes = np.argsort(-outputs["classes"][:, : len(times)])
        tracked_classes = np.array(
            [pitches_to_classes(notes.contour.pitches_at(times)) for notes in model.decode(outputs)]
        )
        top_1_accuracies.append(format_accuracy(ranked_classes[:, :, 0] == reference, reference))
        top_5_accuracies.append(
            format_accuracy((ranked_classes[:, :, :5] == reference[:, :, None]).any(axis=-1), reference)
        )
        tracking_accuracies.append(format_accuracy(tracked_classes == reference, reference))
    rows.append(
        [
            f"`{name}`",
            " / ".join(top_1_accuracies),
            PAPER_RESULTS[name],
            " / ".join(tracking_accuracies),
            " / ".join(top_5_accuracies),
        ]
    )
    if name == "cnn_mel" or name == arguments.models[0] != "cnn_averaged":
        plot_figures(model, ranked_classes[:, :, 0])
baseline_accuracies = [
    format_accuracy(np.array([predict_with_piptrack(waveform) for waveform in waveforms]) == reference, reference)
    for waveforms, reference in splits.values()
]
rows.append(["piptrack", " / ".join(baseline_accuracies), "- / - / 25.0", "", ""])

print("Accuracy in percent: training / validation / test. The paper's top-5 is 99.3 / 98.6 / 96.7.")
for row in [["model", "accuracy", "paper", "with pitch tracking", "top-5"], ["---"] * 5, *rows]:
    print("|", " | ".join(row), "|")
