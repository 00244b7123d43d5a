// Decodes an audio file into blocks of mono samples.

import { isTruncated } from "./truncation.js";

export const MAX_SECONDS = 3600; // the browser decodes the entire file into memory
const MAX_SILENT_AMPLITUDE = 1e-4; // -80 dBFS, which is above the dither of 16-bit audio

export const isSilent = (samples) => samples.every((sample) => Math.abs(sample) <= MAX_SILENT_AMPLITUDE);

const computeEnergy = (samples) => samples.reduce((sum, sample) => sum + sample * sample, 0);

function downmixToMono(channels) {
  const mono = new Float32Array(channels[0].length);
  for (const channel of channels) {
    for (let i = 0; i < mono.length; i++) mono[i] += channel[i] / channels.length;
  }
  // Stereo channels of opposite polarity, as from a miswired cable, cancel in the average.
  const isOutOfPhase = channels.length === 2 && computeEnergy(mono) < 0.003 * computeEnergy(channels[0]);
  return isOutOfPhase ? channels[0].slice() : mono;
}

/** Resolve to the duration of `file` in seconds, or to NaN if the browser can't read it. */
function readDuration(file) {
  const audio = new Audio(URL.createObjectURL(file));
  audio.preload = "metadata";
  return new Promise((resolve) => (audio.onloadedmetadata = audio.onerror = () => resolve(audio.duration))).finally(
    () => URL.revokeObjectURL(audio.src),
  );
}

async function createDecodeError(file) {
  if (await isTruncated(file, 0)) return new Error(`${file.name} is truncated or damaged, and can't be decoded.`);
  if (!/[\0-\x08]/.test(await file.slice(0, 1024).text())) return new Error(`${file.name} is text, not audio.`);
  return new Error(`${file.name} has no audio track that this browser can decode.`);
}

/** An audio file as the source of a Job. */
export class Recording {
  isLive = false;
  duration = 0; // in seconds, once decoded
  warning = null;
  #file;
  #decoded = null; // the latest sample rate, and a promise of the blocks at that rate

  /** Reject if `file` is empty, longer than MAX_SECONDS, or in a format that the browser can't read. */
  static async open(file) {
    if (!file.size) throw new Error(`${file.name} is empty.`);
    const seconds = await readDuration(file);
    if (Number.isNaN(seconds)) throw await createDecodeError(file);
    if (Number.isFinite(seconds) && seconds > MAX_SECONDS) {
      const minutes = Math.ceil(seconds / 60);
      throw new Error(`${file.name} lasts ${minutes} minutes, and the limit is 60. Use keras-notes transcribe.`);
    }
    return new Recording(file);
  }

  constructor(file) {
    this.#file = file;
    this.name = file.name;
  }

  /** Yield one-second blocks at `sampleRate`. Throw before the first if the file is undecodable or silent. */
  async *readBlocks(sampleRate) {
    if (this.#decoded?.sampleRate !== sampleRate) this.#decoded = { sampleRate, blocks: this.#decode(sampleRate) };
    yield* await this.#decoded.blocks;
  }

  toFile() {
    return this.#file;
  }

  close() {}

  async #decode(sampleRate) {
    const context = new OfflineAudioContext(1, 1, sampleRate);
    const audioBuffer = await context.decodeAudioData(await this.#file.arrayBuffer()).catch(async () => {
      throw await createDecodeError(this.#file);
    });
    const channels = Array.from({ length: audioBuffer.numberOfChannels }, (_, i) => audioBuffer.getChannelData(i));
    const blocks = Array.from({ length: Math.ceil(audioBuffer.length / sampleRate) }, (_, i) =>
      downmixToMono(channels.map((channel) => channel.subarray(i * sampleRate, (i + 1) * sampleRate))),
    );
    this.duration = audioBuffer.duration;
    if (await isTruncated(this.#file, this.duration)) {
      const secondsText = this.duration.toFixed(1);
      this.warning = `${this.name} is truncated or damaged: only its first ${secondsText} s could be decoded.`;
    }
    if (blocks.every(isSilent)) throw new Error(this.warning ?? `${this.name} is silent: its peak is below -80 dBFS.`);
    return blocks;
  }
}
