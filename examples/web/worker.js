// Handles the calls of engine.js in the worker thread, one at a time.

import { Graph } from "./graph.js";
import { PianoAnalyzer } from "./piano.js";
import { Stream } from "./stream.js";

const streams = new Map(); // stream ID -> { stream, pianoAnalyzer }
let lastStreamId = 0;

const methods = {
  async open({ modelId, file, sensitivity, isPianoModel }) {
    const graph = await Graph.load(modelId, new Uint8Array(await file.arrayBuffer()), sensitivity);
    streams.set(++lastStreamId, { stream: new Stream(graph), pianoAnalyzer: new PianoAnalyzer(graph, isPianoModel) });
    return { streamId: lastStreamId, sampleRate: graph.timing.sampleRate };
  },
  push({ streamId, samples }) {
    const { stream, pianoAnalyzer } = streams.get(streamId);
    pianoAnalyzer.push(samples);
    return stream.push(samples);
  },
  flush: ({ streamId }) => streams.get(streamId).stream.flush(),
  addReleases: ({ streamId, notes }) => streams.get(streamId).pianoAnalyzer.addReleases(notes),
  close: ({ streamId }) => streams.delete(streamId),
};

async function handleCall({ method, parameters }) {
  try {
    postMessage({ result: await methods[method](parameters) });
  } catch (error) {
    // ONNX Runtime recovers from neither a failed fetch of its WebAssembly nor a trap, so both need a new worker.
    if (/no available backend/.test(error.message)) return postMessage({ isFatal: true });
    const isFatal = error instanceof WebAssembly.RuntimeError;
    postMessage({ error: `${parameters.modelName} can't be used: ${error.message ?? error}`, isFatal });
  }
}

let callQueue = Promise.resolve();
onmessage = ({ data }) => (callQueue = callQueue.then(() => handleCall(data)));
