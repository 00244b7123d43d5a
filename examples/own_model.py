"""Build a new model from `kn.layers`, train it with the CTC loss, and export it for a robot.

usage: python examples/own_model.py [STEPS]
"""

import sys

import keras
from keras import ops

import keras_notes as kn

HOP_SAMPLES = 320

audio = keras.Input((None,))
spectra = [kn.layers.LogSpectrum(max_window=window, hop=HOP_SAMPLES)(audio) for window in (2048, 640)]
key_features = kn.layers.HarmonicTrunk(units=2, channels=12, lags=[(1, 2), (2, 4)])(kn.layers.RelativeLevel()(spectra))
blank_logit = keras.layers.Dense(1)(kn.layers.LSTMP(32, 8, return_sequences=True)(key_features[:, :, :, 1]))
logits = ops.concatenate([blank_logit + 6, key_features[:, :, :, 0]], axis=-1)  # class 0 is the blank; +6 favours it
model = keras.Model(audio, logits)


def convert_to_ctc_targets(audio, labels):
    onsets, pitches = labels["notes"][:, :, 0], labels["notes"][:, :, 2]
    classes = ops.where((onsets >= 0) & (pitches > 0), pitches - 20, 0)  # A0, pitch 21, is class 1
    return audio, kn.losses.CTC.targets(classes, labels["length"] // HOP_SAMPLES)


model.compile(keras.optimizers.Adam(5e-3), kn.losses.CTC(), metrics=[kn.metrics.RecognitionRate()], jit_compile=False)
step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 600
model.fit(kn.data.synthetic(seed=0).map(convert_to_ctc_targets), steps_per_epoch=step_count, shuffle=False)

clips, targets = next(iter(kn.data.synthetic(seed=1).map(convert_to_ctc_targets)))
print("expected classes:", [int(label) for label in targets[0] if label > 0])
print("decoded classes: ", kn.decode_ctc(model(clips))[0])

# `kn.transcribe` needs a graph that ends in a decision layer. Here, notes end immediately and velocity is constant.
zeros = 0 * logits[:, :, 1:]
outputs = {"logits": logits, "sounding": zeros, "onset_shift": zeros, "velocity": zeros + 0.6}
kn.export_onnx(keras.Model(audio, kn.layers.GreedyDecision()(outputs)), "own_model.onnx")
print(kn.transcribe("examples/clips/ode_to_joy.flac", model="own_model.onnx"))
