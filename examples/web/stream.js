const MIN_NOTE_SECONDS = 0.01;
const MAX_FREQUENCY_FRAMES = 150; // a note's frequency is the median over at most this many final frames

function computeMedian(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** Converts samples to events. A note lasts from an onset until its key is inactive or has a new onset. */
export class Stream {
  #graph;
  #buffer = new Float32Array(0);
  #frameCount = 0;
  #activeNotes = new Map(); // key index -> note_on event
  #lastOffsets = new Map(); // key index -> end time of its previous note, in seconds
  #frequencies = []; // one row per recent frame, with a frequency per key or one for all keys

  constructor(graph) {
    this.#graph = graph;
  }

  /** Process any number of mono `samples`, and return the new events, with times limited to `duration` seconds. */
  async push(samples, duration = Infinity) {
    const { hop } = this.#graph.timing;
    const input = new Float32Array(this.#buffer.length + samples.length);
    input.set(this.#buffer);
    input.set(samples, this.#buffer.length);
    const alignedLength = input.length - (input.length % hop);
    this.#buffer = input.slice(alignedLength);
    const events = [];
    for (let start = 0; start < alignedLength; start += this.#graph.samplesPerRun) {
      const outputs = await this.#graph.run(
        input.slice(start, Math.min(start + this.#graph.samplesPerRun, alignedLength)),
      );
      events.push(...this.#decodeFrames(outputs, duration));
    }
    return events;
  }

  /** Zero-pad the input to flush the notes that the model's latency still delays, then end all active notes. */
  async flush() {
    const { sampleRate, hop, latency } = this.#graph.timing;
    const duration = (this.#frameCount * hop + this.#buffer.length) / sampleRate;
    const paddingLength = ((hop - this.#buffer.length) % hop) + 2 * Math.round((latency * sampleRate) / hop) * hop;
    const events = await this.push(new Float32Array(paddingLength), duration);
    return [...events, ...[...this.#activeNotes.keys()].map((key) => this.#endNote(key, duration))];
  }

  *#decodeFrames({ onset, sounding, onset_shift, velocity, confidence, frequency, voicing }, duration) {
    const { sampleRate, hop, latency, lowestPitch } = this.#graph.timing;
    const [, runFrameCount, keyCount] = onset.dims;
    for (let frame = 0; frame < runFrameCount; frame++, this.#frameCount++) {
      if (frequency) {
        this.#frequencies.push(frequency.data.slice(frame * frequency.dims[2], (frame + 1) * frequency.dims[2]));
        if (this.#frequencies.length > 2 * MAX_FREQUENCY_FRAMES) this.#frequencies.shift();
      }
      if (voicing?.data[frame] > 0.5) {
        const pitch = 69 + 12 * Math.log2(frequency.data[frame] / 440);
        yield { kind: "contour", time: (this.#frameCount * hop) / sampleRate - latency, pitch };
      }
      for (let key = 0, i = frame * keyCount; key < keyCount; key++, i++) {
        const hasOnset = onset.data[i] > 0.5;
        let time = ((this.#frameCount + (hasOnset ? onset_shift.data[i] : 0)) * hop) / sampleRate - latency;
        const hasOffset = this.#activeNotes.has(key) && (hasOnset || sounding.data[i] <= 0.5);
        if (hasOffset) yield this.#endNote(key, Math.min(time, duration));
        time = Math.max(time, this.#lastOffsets.get(key) ?? 0);
        if (hasOnset && time < duration) {
          const event = { kind: "note_on", time, pitch: lowestPitch + key, velocity: Math.round(velocity.data[i]) };
          this.#activeNotes.set(key, Object.assign(event, { confidence: confidence.data[i] }));
          yield event;
        }
      }
    }
  }

  #endNote(key, time) {
    const noteOn = this.#activeNotes.get(key);
    this.#activeNotes.delete(key);
    this.#lastOffsets.set(key, Math.max(time, noteOn.time + MIN_NOTE_SECONDS));
    const end = this.#lastOffsets.get(key);
    return { ...noteOn, kind: "note_off", time: end, frequency: this.#estimateFrequency(key, noteOn.time, end) };
  }

  #estimateFrequency(key, onset, offset) {
    if (!this.#frequencies.length) return null;
    const { sampleRate, hop, latency } = this.#graph.timing;
    const [startFrame, endFrame] = [onset, offset].map((time) => Math.round(((time + latency) * sampleRate) / hop));
    const windowLength = Math.min(Math.max(endFrame - startFrame, 1), MAX_FREQUENCY_FRAMES);
    const frames = this.#frequencies.slice(0, this.#frequencies.length - Math.max(this.#frameCount + 1 - endFrame, 0));
    return computeMedian(frames.slice(-windowLength).map((row) => row[Math.min(key, row.length - 1)]));
  }
}
