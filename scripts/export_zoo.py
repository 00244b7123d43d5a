"""Re-export the zoo's graphs from its weights. Run this after changing the layers or the export code.

usage: python scripts/export_zoo.py [NAME...]

The main models also get a portable graph for streaming. The name `_tracking` exports the graphs that post-process
the outputs of format 1 melody graphs.
"""

import sys

import onnx

import keras_notes as kn
from keras_notes.core import registry
from keras_notes.export.onnx_graph import convert_trace
from keras_notes.export.tracing import GraphTracer

STREAMING_MODELS = ("polyphonic", "piano", "melody", "lstmp_80_20")


def export_tracking(model):
    bin_count = model.network.output["pitch" if "pitch" in model.network.output else "classes"].shape[-1]
    input_widths = {"salience": bin_count - bin_count % 12, "voicing": 1, "onset": 1, "onset_shift": 1, "velocity": 1}
    tracer = GraphTracer()
    tracer.trace(
        model.tracking,
        lambda inputs: model.tracking({name.removeprefix("lead_"): tensor for name, tensor in inputs.items()}),
        {f"lead_{name}": (1, None, width) for name, width in input_widths.items()},
    )
    graph = convert_trace(tracer, "tracking")
    onnx.helper.set_model_props(graph, {"latency": str(model.tracking.lag / model.tracking.frame_rate)})
    registry.TRACKING_DIRECTORY.mkdir(exist_ok=True)
    onnx.save(graph, registry.TRACKING_DIRECTORY / f"bins_{model.graph_spec.bins_per_key}.onnx")


for name in sys.argv[1:] or [*registry.names(), registry.NOTATION_MODEL, "_tracking"]:
    if name == "_tracking":
        export_tracking(kn.zoo.load("melody"))
        export_tracking(kn.zoo.load("cnn_mel"))
    else:
        model = kn.zoo.load(name)
        model.export(registry.ZOO_DIRECTORY / name / registry.GRAPH_FILE)
        if name in STREAMING_MODELS:
            model.export(registry.ZOO_DIRECTORY / name / registry.FRAME_GRAPH_FILE, portable=True)
    print(name, flush=True)
