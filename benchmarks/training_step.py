"""Time a training step of LSTMP with this package's CTC loss against Keras's LSTM and CTC, on the same features."""

import time

import keras
import numpy as np

import keras_notes as kn

BATCH_SIZE, FRAME_COUNT, FEATURE_COUNT, CLASS_COUNT, NOTE_COUNT = 32, 400, 257, 89, 24
ROUND_COUNT = 30


def build_model(recurrent_layer, loss):
    model = keras.Sequential(
        [keras.Input((FRAME_COUNT, FEATURE_COUNT)), recurrent_layer, keras.layers.Dense(CLASS_COUNT)]
    )
    model.compile("adam", loss)
    return model


rng = np.random.default_rng(0)
features = rng.normal(size=(BATCH_SIZE, FRAME_COUNT, FEATURE_COUNT)).astype("float32")
labels = rng.integers(1, CLASS_COUNT, (BATCH_SIZE, NOTE_COUNT)).astype("int32")
models = {
    "keras.layers.LSTM(80), keras.losses.CTC": build_model(
        keras.layers.LSTM(80, return_sequences=True), keras.losses.CTC()
    ),
    "kn.layers.LSTMP(80, 20), kn.losses.CTC": build_model(
        kn.layers.LSTMP(80, 20, return_sequences=True), kn.losses.CTC()
    ),
}
step_times = {name: [] for name in models}
for _ in range(ROUND_COUNT):  # interleaved for equal system load; the median excludes the compilation time
    for name, model in models.items():
        start = time.perf_counter()
        model.train_on_batch(features, labels)
        step_times[name].append(time.perf_counter() - start)
keras_seconds, lstmp_seconds = (np.median(seconds) for seconds in step_times.values())
for name, seconds in step_times.items():
    print(f"{name:42}{np.median(seconds) * 1000:5.0f} ms")
print(f"{keras_seconds / lstmp_seconds:.1f} times as fast, on {keras.backend.backend()}")
