// The piano roll. Only the viewport is drawn, so a recording may have any length.

const KEYBOARD_WIDTH = 44;
const RULER_HEIGHT = 24;
const MARGIN_PIXELS = 12;
const DEFAULT_PITCH_RANGE = [47, 76];
const DEFAULT_PIXELS_PER_SECOND = { min: 50, max: 160 };
const MAX_PIXELS_PER_SECOND = 1200;
const DEFAULT_VIEWPORT_SECONDS = 8;
const USER_SCROLL_TIMEOUT_MILLISECONDS = 1000; // playback doesn't scroll until this long after the user has
const TICK_INTERVALS_SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600];
const MAX_CONTOUR_STEP = { seconds: 0.07, semitones: 2 }; // maximum distance between connected contour points
const PITCH_CLASS_NAMES = ["C", "C♯", "D", "D♯", "E", "F", "F♯", "G", "G♯", "A", "A♯", "B"];
const KEY_COLOURS = { white: "#fbfbfa", black: "#2a2f3a", edge: "#c9cbd2", label: "#4c5362" };

const isBlackKey = (pitch) => PITCH_CLASS_NAMES[pitch % 12].length > 1;
const midiToNote = (pitch) => PITCH_CLASS_NAMES[pitch % 12] + (Math.floor(pitch / 12) - 1);
const formatTime = (seconds) => `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;

export class PianoRoll {
  #scrollContainer;
  #canvas;
  #caption;
  #transcription = { notes: [], contour: [], seconds: 0 };
  #source = { duration: 0, isLive: false };
  #view = null;
  #scale = null; // pixels per second; null until the user zooms
  #cursorTime = 0;
  #isPlaying = false;
  #playbackScrollLeft = 0; // the scroll position that playback last set
  #userScrollTime = -Infinity; // from performance.now()
  #isDrawPending = false;
  focusedNote = null; // the note under the pointer, or the one selected with the keyboard

  /** `scrollContainer` contains the canvas's parent, which spans the recording. `caption` shows the focused note. */
  constructor(scrollContainer, caption) {
    this.#caption = caption;
    this.#scrollContainer = scrollContainer;
    this.#canvas = scrollContainer.querySelector("canvas");
    scrollContainer.onscroll = () => {
      if (scrollContainer.scrollLeft !== this.#playbackScrollLeft) this.#userScrollTime = performance.now();
      this.redraw();
    };
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.redraw();
    new ResizeObserver(() => this.redraw()).observe(scrollContainer);
  }

  /** Display `transcription`. The zoom and the scroll position are reset only if `source` has changed. */
  setTranscription(transcription, source) {
    if (source !== this.#source) [this.#scale, this.#scrollContainer.scrollLeft] = [null, 0];
    this.#source = source;
    this.#transcription = transcription;
    this.focusNote(null);
    this.#draw();
  }

  xToTime(x) {
    return this.#view.start + (x - KEYBOARD_WIDTH) / this.#view.scale;
  }

  findNote(x, y) {
    const time = this.xToTime(x);
    const toleranceSeconds = 3 / this.#view.scale;
    const containsPoint = ({ onset, offset, pitch }) =>
      Math.abs(this.#view.pitchToY(pitch - 0.5) - y) <= Math.max(this.#view.rowHeight / 2, 4) &&
      onset - toleranceSeconds <= time &&
      time <= (offset ?? Infinity) + toleranceSeconds;
    return this.#transcription.notes.findLast(containsPoint) ?? null;
  }

  focusNote(note) {
    if (note === this.focusedNote) return;
    this.focusedNote = note;
    const intervalText =
      note && `${note.onset.toFixed(2)} to ${(note.offset ?? this.#transcription.seconds).toFixed(2)} s`;
    this.#caption.textContent = note ? `${midiToNote(note.pitch)}, ${intervalText}` : "";
    this.redraw();
  }

  /** Move the focus by `indexDelta` notes. If no note has focus, focus the first one in the viewport. */
  moveFocus(indexDelta) {
    const notes = this.#transcription.notes.toSorted((a, b) => a.onset - b.onset || a.pitch - b.pitch);
    const index = notes.indexOf(this.focusedNote);
    const note = index < 0 ? notes.find(({ onset }) => onset >= this.#view.start) : notes[index + indexDelta];
    if (!note) return;
    this.focusNote(note);
    this.#scrollToTime(note.onset);
  }

  /** Scale the time axis by `factor`, keeping the time at pixel `x` fixed. */
  zoom(factor, x = KEYBOARD_WIDTH) {
    const time = this.xToTime(x);
    const minScale =
      (this.#view.width - KEYBOARD_WIDTH - MARGIN_PIXELS) /
      Math.max(this.#source.duration, DEFAULT_VIEWPORT_SECONDS);
    this.#scale = Math.min(Math.max(this.#view.scale * factor, minScale), MAX_PIXELS_PER_SECOND);
    this.#updateLayout();
    this.#scrollContainer.scrollLeft = time * this.#scale - (x - KEYBOARD_WIDTH);
    this.#draw();
  }

  /** Move the playback cursor. The viewport follows it from the start of playback, unless the user scrolls away. */
  moveCursor(time, isPlaying) {
    const isUserScrolling = performance.now() - this.#userScrollTime < USER_SCROLL_TIMEOUT_MILLISECONDS;
    if (isPlaying && (!this.#isPlaying || (this.#isInViewport(this.#cursorTime) && !isUserScrolling))) {
      if (this.#scrollToTime(time)) this.#playbackScrollLeft = this.#scrollContainer.scrollLeft;
    }
    this.#cursorTime = time;
    this.#isPlaying = isPlaying;
    this.redraw();
  }

  #isInViewport(time) {
    const x = time * this.#view.scale - this.#scrollContainer.scrollLeft;
    return x >= 0 && x <= this.#view.width - KEYBOARD_WIDTH - MARGIN_PIXELS;
  }

  /** Scroll `time` into the viewport, and return whether it was outside. */
  #scrollToTime(time) {
    if (this.#isInViewport(time)) return false;
    this.#scrollContainer.scrollLeft = time * this.#view.scale - this.#view.width / 10;
    return true;
  }

  redraw() {
    if (this.#isDrawPending) return;
    this.#isDrawPending = true;
    requestAnimationFrame(() => {
      this.#isDrawPending = false;
      this.#draw();
    });
  }

  #draw() {
    const view = (this.#view = this.#updateLayout());
    drawGrid(view);
    if (!this.#source.isLive) drawUntranscribedRange(view, this.#transcription);
    drawNotes(view, this.#transcription, this.focusedNote);
    drawContour(view, this.#transcription);
    view.context.fillStyle = view.getColour("ink");
    if (this.#cursorTime) view.context.fillRect(view.timeToX(this.#cursorTime), 0, 2, view.height);
    drawKeyboard(view, this.#transcription);
  }

  #updateLayout() {
    const scrollContainer = this.#scrollContainer;
    const canvas = this.#canvas;
    const { clientWidth: width, clientHeight: height } = scrollContainer;
    const { min, max } = DEFAULT_PIXELS_PER_SECOND;
    const scale = this.#scale ?? Math.min(Math.max((width - KEYBOARD_WIDTH) / DEFAULT_VIEWPORT_SECONDS, min), max);

    // Auto-scroll to the newest notes, unless the user has scrolled back.
    const shouldAutoScroll =
      this.#source.isLive &&
      this.#source.duration > this.#view?.duration &&
      scrollContainer.scrollLeft + width >= scrollContainer.scrollWidth - 2;
    const contentWidth = Math.max(KEYBOARD_WIDTH + this.#source.duration * scale + MARGIN_PIXELS, width);
    canvas.parentElement.style.width = `${contentWidth}px`;
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    if (shouldAutoScroll) scrollContainer.scrollLeft = scrollContainer.scrollWidth;

    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";

    let [minPitch, maxPitch] = DEFAULT_PITCH_RANGE;
    for (const { pitch } of this.#transcription.notes) {
      minPitch = Math.min(minPitch, Math.max(pitch - 2, 0));
      maxPitch = Math.max(maxPitch, pitch + 2);
    }
    const rowHeight = (height - RULER_HEIGHT) / (maxPitch - minPitch + 1);
    const start = scrollContainer.scrollLeft / scale;
    const style = getComputedStyle(scrollContainer);
    return {
      context,
      width,
      height,
      rowHeight,
      scale,
      duration: this.#source.duration,
      start,
      end: start + width / scale,
      pitches: Array.from({ length: maxPitch - minPitch + 1 }, (_, i) => minPitch + i),
      timeToX: (time) => KEYBOARD_WIDTH + (time - start) * scale,
      pitchToY: (pitch) => (maxPitch - pitch) * rowHeight,
      getColour: (name) => style.getPropertyValue(`--${name}`),
    };
  }
}

function drawGrid({ context, width, height, rowHeight, scale, start, end, pitches, timeToX, pitchToY, getColour }) {
  context.fillStyle = getColour("black-row");
  for (const pitch of pitches.filter(isBlackKey)) context.fillRect(0, pitchToY(pitch), width, rowHeight);
  context.fillStyle = getColour("line");
  for (const pitch of pitches) if (pitch % 12 === 0) context.fillRect(0, Math.round(pitchToY(pitch - 1)), width, 1);
  context.fillRect(0, height - RULER_HEIGHT, width, 1);
  const tickInterval = TICK_INTERVALS_SECONDS.find((seconds) => seconds * scale >= 48) ?? TICK_INTERVALS_SECONDS.at(-1);
  for (let tickTime = Math.ceil(start / tickInterval) * tickInterval; tickTime < end; tickTime += tickInterval) {
    context.fillStyle = getColour("line");
    context.fillRect(Math.round(timeToX(tickTime)), 0, 1, height);
    context.fillStyle = getColour("faint");
    context.fillText(formatTime(tickTime), timeToX(tickTime) + 5, height - RULER_HEIGHT / 2 + 1);
  }
}

function drawUntranscribedRange({ context, height, duration, timeToX, getColour }, { seconds }) {
  context.fillStyle = getColour("untranscribed");
  context.fillRect(timeToX(seconds), 0, timeToX(duration) - timeToX(seconds), height - RULER_HEIGHT);
}

function drawNotes({ context, rowHeight, start, end, timeToX, pitchToY, getColour }, { notes, seconds }, focusedNote) {
  for (const note of notes) {
    const { onset, offset, pitch, velocity } = note;
    if (onset > end || (offset ?? seconds) < start) continue;
    const length = Math.max(timeToX(offset ?? seconds) - timeToX(onset) - 1, 2);
    context.globalAlpha = 0.6 + (0.4 * velocity) / 127;
    context.fillStyle = getColour(offset === null || note === focusedNote ? "sounding" : "accent");
    context.beginPath();
    context.roundRect(timeToX(onset), pitchToY(pitch) + 0.5, length, rowHeight - 1, 3);
    context.fill();
    context.globalAlpha = 1;
    if (rowHeight >= 11 && length >= 30) {
      context.fillStyle = getColour("on-accent");
      context.fillText(midiToNote(pitch), timeToX(onset) + 4, pitchToY(pitch) + rowHeight / 2 + 1);
    }
  }
}

function drawContour({ context, start, end, timeToX, pitchToY, getColour }, { contour }) {
  context.beginPath();
  let previousPoint = { time: -1, pitch: 0 };
  for (const point of contour) {
    if (point.time < start - 1 || point.time > end) continue;
    const { seconds, semitones } = MAX_CONTOUR_STEP;
    const isConnected =
      point.time - previousPoint.time < seconds && Math.abs(point.pitch - previousPoint.pitch) < semitones;
    context[isConnected ? "lineTo" : "moveTo"](timeToX(point.time), pitchToY(point.pitch - 0.5));
    previousPoint = point;
  }
  Object.assign(context, { strokeStyle: getColour("contour"), lineWidth: 2 }).stroke();
}

function drawKeyboard({ context, height, rowHeight, pitches, pitchToY, getColour }, { notes }) {
  const activePitches = new Set(notes.filter((note) => note.offset === null).map((note) => note.pitch));
  const bottom = height - RULER_HEIGHT;
  context.beginPath();
  context.rect(0, 0, KEYBOARD_WIDTH, bottom);
  context.clip();
  context.fillStyle = KEY_COLOURS.edge;
  context.fillRect(0, 0, KEYBOARD_WIDTH, bottom);
  for (let pitch = Math.max(pitches[0] - 1, 0); pitch <= pitches.at(-1) + 1; pitch++) {
    if (isBlackKey(pitch)) continue;
    // A white key extends half a row under each adjacent black key.
    const top = pitchToY(pitch) - (isBlackKey(pitch + 1) ? rowHeight / 2 : 0);
    const keyHeight = pitchToY(pitch) + rowHeight + (isBlackKey(pitch + 11) ? rowHeight / 2 : 0) - top;
    context.fillStyle = activePitches.has(pitch) ? getColour("sounding") : KEY_COLOURS.white;
    context.fillRect(0, top + 0.5, KEYBOARD_WIDTH - 1, keyHeight - 1);
  }
  context.textAlign = "right";
  for (const pitch of pitches) {
    if (isBlackKey(pitch)) {
      context.fillStyle = activePitches.has(pitch) ? getColour("sounding") : KEY_COLOURS.black;
      context.fillRect(0, pitchToY(pitch), KEYBOARD_WIDTH * 0.55, rowHeight);
    } else if (pitch % 12 === 0 && pitch < pitches.at(-1)) {
      context.fillStyle = KEY_COLOURS.label;
      context.fillText(midiToNote(pitch), KEYBOARD_WIDTH - 3, pitchToY(pitch) + rowHeight / 4 + 1);
    }
  }
}
