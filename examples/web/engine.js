// Runs the models in one worker, which is reused so that ONNX Runtime is compiled only once.

import { BUILD_HINT } from "./server.js";

class WorkerClient {
  // A worker loaded from a blob URL inherits the page's Content-Security-Policy; one loaded from a file does not.
  #scriptUrl = URL.createObjectURL(
    new Blob([`import ${JSON.stringify(import.meta.resolve("./worker.js"))};`], { type: "text/javascript" }),
  );
  #worker = new Worker(this.#scriptUrl, { type: "module" });
  #pendingCalls = []; // in the order of their replies
  fatalError = null;

  constructor() {
    this.#worker.onerror = ({ message }) => this.#terminate(message);
    this.#worker.onmessage = ({ data: { result, error, isFatal } }) => {
      if (isFatal) this.#terminate(error);
      else if (error) this.#pendingCalls.shift().reject(new Error(error));
      else this.#pendingCalls.shift().resolve(result);
    };
  }

  async call(method, parameters) {
    if (this.fatalError) throw this.fatalError;
    this.#worker.postMessage({ method, parameters });
    return new Promise((resolve, reject) => this.#pendingCalls.push({ resolve, reject }));
  }

  #terminate(message) {
    this.fatalError = new Error(message ?? `ONNX Runtime didn't load. ${BUILD_HINT}`);
    this.#worker.terminate();
    URL.revokeObjectURL(this.#scriptUrl);
    for (const { reject } of this.#pendingCalls.splice(0)) reject(this.fatalError);
  }
}

let sharedClient = null;
const modelIds = new Map(); // by File, which has no identity in the worker

/** Load the ONNX model in `file`, and resolve to a proxy of its Stream in the worker. The caller must close it. */
export async function openStream(file, sensitivity, isPianoModel = false) {
  if (!sharedClient || sharedClient.fatalError) sharedClient = new WorkerClient();
  const client = sharedClient;
  if (!modelIds.has(file)) modelIds.set(file, modelIds.size);
  const [modelId, modelName] = [modelIds.get(file), file.name];
  const { streamId, sampleRate } = await client.call("open", { modelId, modelName, file, sensitivity, isPianoModel });
  const callStream = (method, parameters) => client.call(method, { streamId, modelName, ...parameters });
  return {
    sampleRate,
    push: (samples) => callStream("push", { samples }),
    flush: () => callStream("flush"),
    addReleases: (notes) => callStream("addReleases", { notes }),
    close: () => callStream("close").catch(() => {}), // a terminated worker has no stream to close
  };
}

/** Load the model in `file` and run it on 0.25 s of silence. Reject with the error if either step fails. */
export async function validateModel(file) {
  const stream = await openStream(file, 0.5);
  await stream.push(new Float32Array(stream.sampleRate / 4)).finally(stream.close);
}
