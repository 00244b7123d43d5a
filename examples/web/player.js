const LOOKAHEAD_SECONDS = 0.25; // notes are scheduled this far ahead of the playback position
const TIMER_INTERVAL_MILLISECONDS = 40;

/** Plays a recording, its notes or both. The recording provides the playback time, even while it is muted. */
export class Player {
  transcription = null;
  #audio = new Audio();
  #context = null;
  #outputNode = null;
  #scheduleEndTime = null;
  #timer = null;
  #shouldPlayNotes = true;

  /** Call `onChange` whenever the playback time or the playback state changes. */
  constructor(onChange) {
    const audio = this.#audio;
    audio.onplaying = () => {
      clearInterval(this.#timer);
      this.#timer = setInterval(() => (this.#scheduleNotes(), onChange()), TIMER_INTERVAL_MILLISECONDS);
    };
    audio.onplay = onChange;
    audio.onseeking = () => (this.#cancelScheduledNotes(), onChange());
    audio.onpause = audio.onemptied = () => (clearInterval(this.#timer), this.#cancelScheduledNotes(), onChange());
  }

  get time() {
    return this.#audio.currentTime;
  }

  get isLoaded() {
    return Boolean(this.#audio.src);
  }

  get isPlaying() {
    return !this.#audio.paused;
  }

  /** Select the audible sources: "recording", "notes" or "both". */
  set mode(mode) {
    this.#audio.muted = mode === "notes";
    this.#shouldPlayNotes = mode !== "recording";
    this.#cancelScheduledNotes();
  }

  load(file) {
    URL.revokeObjectURL(this.#audio.src);
    if (file) this.#audio.src = URL.createObjectURL(file);
    else this.#audio.removeAttribute("src");
    this.#audio.load();
  }

  seek(seconds) {
    if (this.isLoaded) this.#audio.currentTime = Math.max(seconds, 0);
  }

  pause() {
    if (this.isPlaying) this.#audio.pause();
  }

  async togglePlayback() {
    if (this.isPlaying) return this.pause();
    this.#context ??= new AudioContext();
    await this.#audio.play().catch((error) => {
      if (error.name !== "AbortError") throw new Error("This browser can't play that recording.");
    });
  }

  #cancelScheduledNotes() {
    this.#outputNode?.disconnect();
    this.#outputNode = this.#scheduleEndTime = null;
  }

  #scheduleNotes() {
    if (!this.#shouldPlayNotes) return;
    const context = this.#context;
    const playbackTime = this.time;
    const previousScheduleEnd = this.#scheduleEndTime;
    if (!this.#outputNode) (this.#outputNode = new DynamicsCompressorNode(context)).connect(context.destination);
    for (const { onset, offset, pitch, velocity } of this.transcription.notes) {
      if (
        onset >= playbackTime + LOOKAHEAD_SECONDS ||
        (previousScheduleEnd === null ? offset <= playbackTime : onset < previousScheduleEnd)
      )
        continue;
      const start = context.currentTime + Math.max(onset - playbackTime, 0);
      const end = Math.max(context.currentTime + offset - playbackTime, start + 0.05);
      const oscillator = new OscillatorNode(context, { type: "triangle", frequency: 440 * 2 ** ((pitch - 69) / 12) });
      const envelope = new GainNode(context, { gain: 0 });
      envelope.gain.setTargetAtTime(0.05 + 0.15 * (velocity / 127), start, 0.003).setTargetAtTime(0, end, 0.015);
      oscillator.connect(envelope).connect(this.#outputNode);
      oscillator.start(start);
      oscillator.stop(end + 0.1);
    }
    this.#scheduleEndTime = playbackTime + LOOKAHEAD_SECONDS;
  }
}
