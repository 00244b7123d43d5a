import itertools
import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import run_python

import keras_notes as kn
from keras_notes.errors import OptionError
from keras_notes.evaluation.metrics import compute_edit_distance
from keras_notes.losses import decode_ctc

LOGITS = np.random.default_rng(0).normal(size=(3, 6, 3)).astype("float32")
LABELS, FRAME_COUNTS = np.array([[1, 1, 2], [2, 0, 0], [0, 0, 0]]), np.array([6, 3, 4])
TARGETS = kn.losses.CTC.targets(LABELS, FRAME_COUNTS).numpy()


def collapse_path(path):
    return [label for label, _ in itertools.groupby(path) if label]


def compute_loss_and_gradient():
    logits = tf.constant(LOGITS)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = kn.losses.CTC()(TARGETS, logits)
    return float(loss), tape.gradient(loss, logits).numpy()


def test_loss_sums_over_all_paths_of_the_unpadded_length():
    losses = []
    for logits, labels, frame_count in zip(LOGITS, LABELS, FRAME_COUNTS, strict=True):
        probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        paths = [
            path
            for path in itertools.product(range(3), repeat=frame_count)
            if collapse_path(path) == list(labels[labels > 0])
        ]
        losses.append(-np.log(sum(probabilities[range(frame_count), path].prod() for path in paths)))
    loss, gradient = compute_loss_and_gradient()
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert not gradient[1, 3:].any()


@pytest.mark.full
def test_jax_gives_the_same_loss_and_gradients():
    code = """
import json, sys, jax, numpy as np, keras_notes as kn
logits, targets = (np.array(part) for part in json.loads(sys.argv[1]))
loss = lambda logits: kn.losses.CTC()(targets, logits)
print(json.dumps([part.tolist() for part in jax.value_and_grad(loss)(logits)]))
"""
    inputs = json.dumps([array.tolist() for array in (LOGITS, TARGETS)])
    loss, gradient = json.loads(run_python(code, inputs, env={**os.environ, "KERAS_BACKEND": "jax"}))
    expected_loss, expected_gradient = compute_loss_and_gradient()
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert np.array(gradient) == pytest.approx(expected_gradient, abs=1e-5)


def test_the_metric_is_one_minus_the_label_error_rate():
    rng = np.random.default_rng(1)
    logits, frame_counts = rng.normal(size=(20, 15, 4)).astype("float32"), rng.integers(1, 16, 20)
    labels = rng.integers(1, 4, (20, 8)) * (np.arange(8) < rng.integers(0, 9, (20, 1)))
    predictions = [
        np.array(collapse_path(clip_logits[:frame_count].argmax(axis=1)))
        for clip_logits, frame_count in zip(logits, frame_counts, strict=True)
    ]
    error_count = sum(
        compute_edit_distance(reference[reference > 0], prediction)
        for reference, prediction in zip(labels, predictions, strict=True)
    )
    recognition_rate = kn.metrics.RecognitionRate()(kn.losses.CTC.targets(labels, frame_counts), logits)
    assert float(recognition_rate) == pytest.approx(1 - error_count / np.count_nonzero(labels))


@pytest.mark.parametrize(
    ("targets", "has_mask"),
    [(TARGETS, False), (LABELS, False), (LABELS, True)],
    ids=["frame counts", "labels only", "labels and a mask"],
)
def test_custom_model_converges_with_ctc_loss(targets, has_mask):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((None, 3)), kn.layers.LSTMP(16, 8, return_sequences=True), keras.layers.Dense(3)]
    model = keras.Sequential([layers[0], *[keras.layers.Masking()] * has_mask, *layers[1:]])
    inputs = LOGITS * (np.arange(6) < FRAME_COUNTS[:, None])[:, :, None] if has_mask else LOGITS
    model.compile(keras.optimizers.Adam(0.05), kn.losses.CTC(), metrics=[kn.metrics.RecognitionRate()])
    model.optimizer.build(model.trainable_weights)  # or the step is traced twice
    history = model.fit(inputs, targets, epochs=40, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] / 4
    assert history["recognition_rate"][-1] == 1


@pytest.mark.parametrize("masked_frames", [[0, 0], [1, 2], [3, 3]], ids=["leading", "interior", "trailing"])
def test_masked_frames_do_not_affect_loss_metric_or_decoding(masked_frames):
    logits = keras.layers.Masking(9.0)(np.insert(LOGITS[:, :3], masked_frames, 9.0, axis=1))
    labels = np.array([[1, 2], [2, 0], [0, 0]])
    for create_function in (lambda: kn.losses.CTC(reduction=None), kn.metrics.RecognitionRate):
        expected = create_function()(labels, LOGITS[:, :3]).numpy()
        assert create_function()(labels, logits).numpy() == pytest.approx(expected, rel=1e-5)
    assert decode_ctc(logits) == decode_ctc(LOGITS[:, :3])


def test_mask_combines_with_frame_counts_and_may_exclude_a_whole_clip():
    logits = np.insert(LOGITS, 0, 9.0, axis=1)
    logits[2] = 9.0
    loss = kn.losses.CTC(reduction=None)
    losses = loss(kn.losses.CTC.targets(LABELS, FRAME_COUNTS + 1), keras.layers.Masking(9.0)(logits))
    assert losses.numpy() == pytest.approx([*loss(TARGETS, LOGITS).numpy()[:2], 0], abs=1e-5)


@pytest.mark.parametrize("sample_weight", [None, np.float32([2])])
def test_frame_metrics_skip_masked_frames(sample_weight):
    reference = np.float32([[[1], [0], [1]]])
    estimate = keras.layers.Masking(9.0)(np.float32([[[1], [0], [9]]]))
    for metric in (kn.metrics.OnsetF1(), kn.metrics.OverallAccuracy()):
        assert float(metric(reference, estimate, sample_weight)) == 1


def test_decode_ctc_collapses_the_best_path_of_each_clip():
    paths = LOGITS.argmax(axis=-1)
    assert decode_ctc(LOGITS) == [collapse_path(path) for path in paths]
    for frame_counts in (FRAME_COUNTS, [0, 1, 2]):
        expected = [collapse_path(path[:count]) for path, count in zip(paths, frame_counts, strict=True)]
        assert decode_ctc(LOGITS, frame_counts) == expected


@pytest.mark.parametrize("arguments", [(LOGITS[0],), (LOGITS, [6]), (LOGITS, [6, 6, 1920]), (LOGITS, [6, 6, 0.5])])
def test_decode_ctc_rejects_invalid_shapes_and_frame_counts(arguments):
    with pytest.raises(OptionError, match="Received: (shape|frame_counts)="):
        decode_ctc(*arguments)
