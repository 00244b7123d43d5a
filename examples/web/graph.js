import * as ort from "./runtime/ort.wasm.bundle.min.js";
import { readMetadata, setSensitivity } from "./metadata.js";

const FORMAT_VERSION = 2;
const OUTPUT_NAMES = ["onset", "sounding", "onset_shift", "velocity", "confidence"];
const MAX_HOPS_PER_RUN = 50;
const DEFAULT_SENSITIVITY = 0.5;

ort.env.wasm.numThreads = 1;

const sessions = new Map(); // creating one costs as much as transcribing 15 s of audio

function readTiming(metadata) {
  const getNumber = (key) => {
    if (!metadata.has(key)) throw new Error(`it was not exported by keras-notes, as its metadata has no ${key}.`);
    return Number(metadata.get(key));
  };
  if (getNumber("format_version") > FORMAT_VERSION) {
    throw new Error(`its format_version is newer than ${FORMAT_VERSION}, which this page reads.`);
  }
  if (metadata.has("bins_per_key") && getNumber("format_version") < 2) {
    throw new Error("a melody graph of format 1 gives no notes. Export the model again.");
  }
  const [sampleRate, hop, latency, lowestPitch] = ["sample_rate", "hop", "latency", "lowest_pitch"].map(getNumber);
  if (!(sampleRate > 0 && hop > 0 && latency >= 0)) throw new Error("its sample_rate, hop or latency is out of range.");
  return { sampleRate, hop, latency, lowestPitch };
}

/** An exported model, and its streaming state. */
export class Graph {
  #session;
  #state = {};
  #constantInputs = {};

  /** Load the model in `bytes`. Calls with equal `modelId` must pass equal `bytes`. */
  static async load(modelId, bytes, sensitivity) {
    const metadata = readMetadata(bytes);
    const timing = readTiming(metadata);
    const key = setSensitivity(bytes, sensitivity) ? `${modelId} ${sensitivity}` : modelId;
    if (!sessions.has(key)) sessions.set(key, await ort.InferenceSession.create(bytes, { logSeverityLevel: 4 }));
    const session = sessions.get(key);
    const missingOutput = OUTPUT_NAMES.find((name) => !session.outputNames.includes(name));
    if (missingOutput) throw new Error(`it doesn't decide on notes, as it has no output named ${missingOutput}.`);
    return new Graph(timing, session, sensitivity, metadata.get("sensitivity_state"));
  }

  constructor(timing, session, sensitivity, sensitivityState) {
    this.timing = timing;
    const isPortable = session.inputMetadata.find(({ name }) => name === "audio")?.shape[1] === timing.hop;
    this.samplesPerRun = timing.hop * (isPortable ? 1 : MAX_HOPS_PER_RUN);
    this.hasContour = ["salience", "voicing"].every((name) => session.outputNames.includes(name));
    this.#session = session;
    for (const { name, shape } of session.inputMetadata) {
      if (!name.startsWith("state_")) continue;
      this.#state[name] = new ort.Tensor(new Float32Array(shape.reduce((a, b) => a * b, 1)), shape);
    }
    if (sensitivityState in this.#state) this.#state[sensitivityState].data[0] = sensitivity - DEFAULT_SENSITIVITY;
    if (session.inputNames.includes("sensitivity")) {
      this.#constantInputs.sensitivity = new ort.Tensor(Float32Array.of(sensitivity), []);
    }
  }

  /** Run the model on `samples`, a multiple of `hop` long. Return the (1, frames, keys) tensors by output name. */
  async run(samples) {
    const audio = new ort.Tensor(samples, [1, samples.length]);
    const outputs = await this.#session.run({ audio, ...this.#state, ...this.#constantInputs });
    for (const name in this.#state) this.#state[name] = outputs[`new_${name}`];
    return outputs;
  }
}
