import { Resampler } from "./resampler.js";
import { isSilent, MAX_SECONDS } from "./recording.js";

const PCM_SCALE = 32767;
const POLL_INTERVAL_MILLISECONDS = 20;
const MAX_CHUNKS_PER_BLOCK = 375; // chunks of 128 samples: 1 s at 48 kHz
const SILENCE_WARNING_SECONDS = 3;
const MUTE_HINT = "Unmute it, or select another input in the browser's settings.";
const ERROR_MESSAGES = {
  NotAllowedError: "The microphone wasn't allowed. Allow it in the browser's settings for this site.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone couldn't be opened. Another program may be using it.",
};

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers offer the microphone only on localhost or over HTTPS.");
  // These filters are designed for speech, and distort music.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  try {
    return await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    throw new Error(ERROR_MESSAGES[error.name] ?? `The microphone couldn't be opened: ${error.message}`);
  }
}

function decodePcm(chunks) {
  const samples = new Float32Array(chunks.reduce((sum, chunk) => sum + chunk.length, 0));
  let index = 0;
  for (const chunk of chunks) for (const value of chunk) samples[index++] = value / PCM_SCALE;
  return samples;
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** One microphone recording as the source of a Job. Its capture is independent of the jobs that read it. */
export class Microphone {
  name = "microphone";
  warning = null;
  #onChange;
  #capturePromise = null;
  #track = null;
  #context = null;
  #isClosed = false;
  #pcmChunks = [];
  #sampleCount = 0;
  #lastSignalTime = null; // the end of the latest chunk that was not silent, in seconds

  /** Call `onChange` when the capture starts and when `warning` changes. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  get isLive() {
    return this.#sampleCount > 0 && !this.#isClosed;
  }

  get duration() {
    return this.#sampleCount && this.#sampleCount / this.#context.sampleRate;
  }

  /**
   * Yield the recording from its start, in blocks at `sampleRate`, until the capture ends. The first call starts the
   * capture. Nothing is yielded while all of the recording is silent.
   */
  async *readBlocks(sampleRate) {
    await (this.#capturePromise ??= this.#startCapture());
    while (this.#lastSignalTime === null) {
      if (this.#isClosed) throw new Error(this.warning ?? `The microphone was silent. ${MUTE_HINT}`);
      await sleep(POLL_INTERVAL_MILLISECONDS);
    }
    const resampler = new Resampler(this.#context.sampleRate, sampleRate);
    for (let chunkIndex = 0; !this.#isClosed || chunkIndex < this.#pcmChunks.length; ) {
      const chunks = this.#pcmChunks.slice(chunkIndex, chunkIndex + MAX_CHUNKS_PER_BLOCK);
      chunkIndex += chunks.length;
      if (chunks.length) yield resampler.push(decodePcm(chunks));
      if (chunks.length < MAX_CHUNKS_PER_BLOCK) await sleep(POLL_INTERVAL_MILLISECONDS);
    }
  }

  /** End the capture, with `warning` as the reason if the user didn't end it. The samples remain readable. */
  close(warning = null) {
    if (this.#isClosed) return;
    this.#isClosed = true;
    this.warning = warning;
    this.#track?.stop();
    this.#context?.close();
  }

  async #startCapture() {
    const stream = await openMicrophone();
    [this.#track] = stream.getAudioTracks();
    if (this.#isClosed) return this.#track.stop(); // closed during the permission prompt
    this.#track.onended = () => this.close("The microphone was disconnected.");
    this.#context = new AudioContext(); // the device's native sample rate, as Firefox may reject any other
    await this.#context.audioWorklet.addModule(import.meta.resolve("./capture.js"));
    const monoOptions = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const captureNode = new AudioWorkletNode(this.#context, "capture", monoOptions);
    captureNode.port.onmessage = ({ data }) => this.#isClosed || this.#addSamples(data);
    this.#context.createMediaStreamSource(stream).connect(captureNode);
  }

  #addSamples(samples) {
    const previousWarning = this.warning;
    this.#pcmChunks.push(Int16Array.from(samples, (sample) => Math.max(Math.min(sample, 1), -1) * PCM_SCALE));
    this.#sampleCount += samples.length;
    if (!isSilent(samples)) this.#lastSignalTime = this.duration;
    const isMuted = this.duration - (this.#lastSignalTime ?? 0) >= SILENCE_WARNING_SECONDS;
    this.warning = isMuted ? `The microphone is silent. ${MUTE_HINT}` : null;
    if (this.duration > MAX_SECONDS - 60) this.close("The recording was stopped at the limit of 59 minutes.");
    if (this.warning !== previousWarning || this.#pcmChunks.length === 1) this.#onChange();
  }

  /** Return the recorded samples as a WAV file. */
  toFile() {
    const byteCount = 2 * this.#sampleCount;
    const encodeFourCc = (text) => new Uint32Array(new TextEncoder().encode(text).buffer)[0];
    const rate = this.#context.sampleRate;
    const formatChunk = [encodeFourCc("fmt "), 16, 1 | (1 << 16), rate, 2 * rate, 2 | (16 << 16)]; // mono 16-bit PCM
    const header = Uint32Array.of(
      encodeFourCc("RIFF"),
      36 + byteCount,
      encodeFourCc("WAVE"),
      ...formatChunk,
      encodeFourCc("data"),
      byteCount,
    );
    return new File([header, ...this.#pcmChunks], "microphone.wav", { type: "audio/wav" });
  }
}
