"""Print the note events detected in mono 16-bit little-endian PCM from standard input.

It needs only numpy, and onnxruntime for an .onnx file or ai-edge-litert for a .tflite one.

arecord -q -t raw -f S16_LE -c 1 -r 16000 | python listen.py model.onnx
"""

import json
import math
import os
import signal
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # otherwise onnxruntime stores a device ID on import and sends telemetry

import numpy as np

FORMAT_VERSION = 2
OUTPUT_NAMES = ["onset", "sounding", "onset_shift", "velocity", "confidence"]
MAX_HOPS_PER_RUN = 48
MIN_NOTE_SECONDS = 0.01


def load_onnx(model_bytes):
    """Return the metadata, the input shapes and the inference function of the ONNX model in `model_bytes`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # fatal only; errors are raised as exceptions
    session = onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
    output_names = [tensor.name for tensor in session.get_outputs()]
    input_shapes = {tensor.name: tensor.shape for tensor in session.get_inputs()}

    def run_inference(**inputs):
        return dict(zip(output_names, session.run(output_names, inputs), strict=True))

    return session.get_modelmeta().custom_metadata_map, input_shapes, run_inference


def load_tflite(model_bytes):
    from ai_edge_litert import interpreter, schema_py_generated

    run_inference = interpreter.Interpreter(model_content=model_bytes, num_threads=1).get_signature_runner()
    model = schema_py_generated.ModelT.InitFromPackedBuf(model_bytes, 0)
    metadata = {entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    input_shapes = {name: list(details["shape"]) for name, details in run_inference.get_input_details().items()}
    return metadata, input_shapes, run_inference


class Graph:
    """An exported model, and its streaming state."""

    def __init__(self, path):
        load_model = load_tflite if path.endswith(".tflite") else load_onnx
        metadata, input_shapes, self.run_inference = load_model(Path(path).read_bytes())

        def get_metadata_number(key):
            if key not in metadata:
                raise ValueError(f"not exported by keras-notes: its metadata has no {key}")
            return float(metadata[key])

        if get_metadata_number("format_version") > FORMAT_VERSION:
            raise ValueError(f"its format_version is newer than {FORMAT_VERSION}, which this program reads")
        if "bins_per_key" in metadata and get_metadata_number("format_version") < 2:
            raise ValueError("a melody graph of format 1 gives no notes; export the model again")
        self.sample_rate, self.hop = int(get_metadata_number("sample_rate")), int(get_metadata_number("hop"))
        self.latency, self.lowest_pitch = get_metadata_number("latency"), int(get_metadata_number("lowest_pitch"))
        if not (self.sample_rate > 0 and self.hop > 0 and self.latency >= 0):
            raise ValueError("its sample_rate, hop or latency is out of range")
        self.is_single_hop = input_shapes["audio"][1] == self.hop
        self.constant_inputs = {"sensitivity": np.array(0.5, np.float32)} if "sensitivity" in input_shapes else {}
        self.state = {
            name: np.zeros(shape, np.float32) for name, shape in input_shapes.items() if name.startswith("state_")
        }

    def run(self, samples):
        """Run the model on `samples`, a multiple of `hop` long. Return one (frames, keys) array per output name."""
        run_outputs = []
        for audio in samples.reshape(-1, self.hop if self.is_single_hop else len(samples)):
            run_outputs.append(self.run_inference(audio=audio[None], **self.constant_inputs, **self.state))
            self.state = {name: run_outputs[-1][f"new_{name}"] for name in self.state}
        return [np.concatenate([results[name][0] for results in run_outputs]) for name in OUTPUT_NAMES]


class EventPrinter:
    """Decode frames and print the events. A note lasts from an onset until its key is inactive or has a new onset."""

    def __init__(self, graph):
        self.graph = graph
        self.frame_count = 0
        self.active_notes = {}  # key index -> note_on event
        self.last_offsets = {}  # key index -> end time of its previous note, in seconds

    def decode_frames(self, outputs, duration=math.inf):
        for onset, sounding, onset_shift, velocity, confidence in zip(*outputs, strict=True):
            for key in sorted({*np.flatnonzero(onset > 0.5).tolist(), *self.active_notes}):
                has_onset = onset[key] > 0.5
                frame_position = self.frame_count + (float(onset_shift[key]) if has_onset else 0)
                time = frame_position * self.graph.hop / self.graph.sample_rate - self.graph.latency
                if key in self.active_notes and (has_onset or sounding[key] <= 0.5):
                    self.end_note(key, min(time, duration))
                time = max(time, self.last_offsets.get(key, 0.0))
                if has_onset and time < duration:
                    self.start_note(key, time, float(velocity[key]), float(confidence[key]))
            self.frame_count += 1

    def end_active_notes(self, duration):
        for key in sorted(self.active_notes):
            self.end_note(key, duration)

    def start_note(self, key, time, velocity, confidence):
        self.active_notes[key] = {
            "kind": "note_on",
            "time": round(time, 4),
            "pitch": self.graph.lowest_pitch + key,
            "velocity": round(velocity),
            "confidence": round(confidence, 3),
        }
        print(json.dumps(self.active_notes[key]), flush=True)

    def end_note(self, key, time):
        note_on = self.active_notes.pop(key)
        self.last_offsets[key] = round(max(time, note_on["time"] + MIN_NOTE_SECONDS), 4)
        print(json.dumps({**note_on, "kind": "note_off", "time": self.last_offsets[key]}), flush=True)


def decode_pcm(pcm):
    return np.frombuffer(pcm, "<i2", len(pcm) // 2).astype(np.float32) / 32768


def transcribe_stdin(graph):
    if os.isatty(0):
        raise ValueError(f"pipe sound in, as from: arecord -q -t raw -f S16_LE -c 1 -r {graph.sample_rate}")
    printer, hop_bytes, buffer = EventPrinter(graph), 2 * graph.hop, b""
    while chunk := os.read(0, MAX_HOPS_PER_RUN * hop_bytes):
        buffer += chunk
        if aligned_size := len(buffer) - len(buffer) % hop_bytes:
            printer.decode_frames(graph.run(decode_pcm(buffer[:aligned_size])))
            buffer = buffer[aligned_size:]

    # Zero-pad to complete the last hop and to flush the notes that the model's latency still delays.
    remaining_samples = decode_pcm(buffer)
    duration = (printer.frame_count * graph.hop + len(remaining_samples)) / graph.sample_rate
    padding_size = (
        -len(remaining_samples) % graph.hop + 2 * round(graph.latency * graph.sample_rate / graph.hop) * graph.hop
    )
    if padding_size:
        printer.decode_frames(graph.run(np.pad(remaining_samples, (0, padding_size))), duration)
    printer.end_active_notes(duration)


def close_input(*_):
    """Redirect standard input to the null device, so that the next read returns end of file."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def main():
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: listen.py MODEL < mono 16-bit little-endian PCM at the model's sample rate")
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, close_input)  # so that every active note gets a note_off
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        transcribe_stdin(Graph(sys.argv[1]))
    except Exception as error:  # the runtimes' exceptions share no more specific base class
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        sys.exit(f"listen: {sys.argv[1]}: {reason}")


if __name__ == "__main__":
    main()
