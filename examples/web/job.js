import { openStream } from "./engine.js";
import { NoteAccumulator } from "./note_accumulator.js";

/** One transcription of `source`, a Recording or a Microphone, with `settings` from getSettings. */
export class Job {
  transcription = new NoteAccumulator();
  state = "loading"; // then "opening", "running", and "finished" or "stopped"
  #abortController = new AbortController();

  constructor(source, settings) {
    this.source = source;
    this.settings = settings;
  }

  get isActive() {
    return this.state !== "finished" && this.state !== "stopped";
  }

  abort() {
    this.#abortController.abort();
  }

  /** Transcribe until the source ends or `abort` is called. Call `onProgress` once the model loads and per block. */
  async run(onProgress) {
    const { signal } = this.#abortController;
    const { source, settings, transcription } = this;
    let stream;
    let finalState = "stopped";
    try {
      stream = await openStream(await settings.loadModel(signal), settings.sensitivity, settings.isPianoModel);
      if (signal.aborted) return;
      this.state = "opening";
      onProgress();
      let isComplete = true;
      for await (const samples of source.readBlocks(stream.sampleRate)) {
        if (signal.aborted) {
          isComplete = false;
          break;
        }
        transcription.addEvents(await stream.push(samples), samples.length / stream.sampleRate);
        this.state = "running";
        onProgress();
      }
      transcription.addEvents(await stream.flush());
      Object.assign(transcription, await stream.addReleases(transcription.notes));
      if (isComplete) finalState = "finished";
    } finally {
      transcription.endActiveNotes();
      this.state = finalState;
      stream?.close();
    }
  }
}
