"""Time one transcriber, from audio files to notes. `peers.py` runs this script in that transcriber's environment.

usage: python benchmarks/peer.py NAME RECORDING...      print the CPU seconds, excluding loading and a warm-up
       python benchmarks/peer.py NAME --once RECORDING  transcribe once, for timing the whole process
"""

import contextlib
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def load_basic_pitch():
    import basic_pitch.inference
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    model = basic_pitch.inference.Model(basic_pitch.ICASSP_2022_MODEL_PATH)
    model.model = onnxruntime.InferenceSession(basic_pitch.ICASSP_2022_MODEL_PATH, session_options)
    return lambda path: basic_pitch.inference.predict(path, model)


def load_transkun():
    import librosa
    import moduleconf
    import torch
    import transkun

    # Transkun uses torchaudio only to build a filter bank, which its checkpoint contains.
    stub = SimpleNamespace(melscale_fbanks=lambda n_freqs, n_mels, **kwargs: torch.zeros(n_freqs, n_mels))
    sys.modules["torchaudio"] = SimpleNamespace(functional=stub)
    pretrained_directory = Path(transkun.__file__).with_name("pretrained")
    config = moduleconf.parseFromFile(str(pretrained_directory / "2.0.conf"))["Model"]
    model = config.module.TransKun(conf=config.config).eval()
    checkpoint = torch.load(pretrained_directory / "2.0.pt", "cpu")
    model.load_state_dict(checkpoint.get("best_state_dict") or checkpoint["state_dict"], strict=False)
    torch.set_grad_enabled(False)
    return lambda path: model.transcribe(torch.from_numpy(librosa.load(path, sr=model.fs)[0][:, None]))


def load_swift_f0():
    import librosa
    import swift_f0

    detector = swift_f0.SwiftF0(threads=1)
    return lambda path: swift_f0.segment_notes(detector.detect(*librosa.load(path, sr=16000)))


def load_keras_notes():
    import keras_notes

    return lambda path: keras_notes.transcribe(path, name, rhythm_model=None)  # the peers detect no beats


name, *paths = sys.argv[1:]
with contextlib.redirect_stdout(sys.stderr):
    loaders = {"basic_pitch": load_basic_pitch, "transkun": load_transkun, "swift_f0": load_swift_f0}
    transcribe = loaders.get(name, load_keras_notes)()
    transcribe(paths[-1])
    start = time.process_time()
    for path in [] if paths[0] == "--once" else paths:
        transcribe(path)
print(time.process_time() - start)
