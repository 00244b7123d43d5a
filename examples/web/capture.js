// Posts microphone samples from the audio thread to the main thread.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    process([[samples]]) {
      if (samples) this.port.postMessage(samples);
      return true;
    }
  },
);
