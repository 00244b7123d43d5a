"""Profile a graph by operation type, for large chunks (files) and for single frames (streaming).

usage: python benchmarks/operations.py MODEL
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime

from keras_notes.core import registry
from keras_notes.runtime.loading import load_graph

for frame_count in (load_graph(sys.argv[1]).spec.frames_per_run, 1):
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_profiling, options.profile_file_prefix = True, f"{temporary_directory}/profile"
        session = onnxruntime.InferenceSession(registry.locate_model(sys.argv[1]) / registry.GRAPH_FILE, options)
        states = (tensor for tensor in session.get_inputs() if tensor.name.startswith("state_"))
        inputs = {state.name: np.zeros(state.shape, np.float32) for state in states}
        hop = int(session.get_modelmeta().custom_metadata_map["hop"])
        inputs["audio"] = np.random.default_rng(0).normal(0, 0.1, (1, frame_count * hop)).astype(np.float32)
        for _ in range(30):
            session.run(None, inputs)
        durations = Counter()
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            # A loop's body is listed separately.
            if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in ("Loop", "Scan"):
                durations[event["args"]["op_name"]] += event["dur"]
    fractions = (f"{op} {duration / durations.total():.0%}" for op, duration in durations.most_common(8))
    print(f"{frame_count} frames a run:", ", ".join(fractions))
