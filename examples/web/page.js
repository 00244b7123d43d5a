// Connects the controls to the session, the player and the piano roll.

import { toCsv } from "./csv.js";
import { addGestures } from "./gestures.js";
import { Microphone } from "./microphone.js";
import { toMidi } from "./midi.js";
import { Player } from "./player.js";
import { Recording } from "./recording.js";
import { PianoRoll } from "./roll.js";
import { fetchFile } from "./server.js";
import { Session } from "./session.js";
import { addModel, getSettings, restoreSettings } from "./settings.js";
import { showStatus } from "./status.js";

const getElement = (id) => document.getElementById(id);
const roll = new PianoRoll(getElement("roll"), getElement("caption"));
const player = new Player(showPlaybackState);
const downloadedSources = new WeakSet();
const session = new Session({
  // startMicrophone asks before the capture starts, so that no dialog interrupts the performance.
  confirmReplace: ({ source }) => source instanceof Microphone || confirmDiscard(),
  onReplace({ source, transcription }, previousJob) {
    if (source !== previousJob?.source) player.load(null);
    player.transcription = transcription;
    roll.setTranscription(transcription, source);
  },
  onRollback: ({ settings }) => restoreSettings(settings),
  onChange: showSession,
});
const showError = (error) => session.setError(error);

function showSession() {
  showStatus(session);
  if (session.isBusy) player.pause();
  else if (session.currentJob && !player.isLoaded) player.load(session.source.toFile());
  roll.redraw();
}

function showPlaybackState() {
  getElement("play").textContent = player.isPlaying ? "Pause" : "Play";
  getElement("clock").textContent = `${player.time.toFixed(1)} s`;
  roll.moveCursor(player.time, player.isPlaying);
}

function hasUnsavedRecording() {
  const source = session.currentJob?.source;
  return source instanceof Microphone && !downloadedSources.has(source);
}

function confirmDiscard() {
  return !hasUnsavedRecording() || confirm("The microphone recording hasn't been downloaded. Discard it?");
}

function startMicrophone() {
  if (confirmDiscard()) session.startJob(new Microphone(showSession), getSettings());
}

/** Transcribe `source` from its start with the selected settings. A microphone continues to record. */
function transcribeSource(source = session.source) {
  if (source) session.startJob(source, getSettings());
  else session.setError(null);
}

/** Open the first model and the first recording in `files`. If either is invalid, throw and change no state. */
async function openFiles(files) {
  const modelFile = files.find((file) => /\.onnx$/i.test(file.name));
  const audioFile = files.find((file) => !/\.onnx$/i.test(file.name));
  const recording = audioFile && (await Recording.open(audioFile));
  if (modelFile) await addModel(modelFile);
  if (recording || modelFile) transcribeSource(recording);
}

let openQueue = Promise.resolve(); // serializes the calls to openFiles
const enqueueFiles = (files) => (openQueue = openQueue.then(() => openFiles(files)).catch(showError));

function downloadFile(content, suffix) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  link.download = session.source.name.replace(/\.\w+$/, "") + suffix;
  link.click();
  URL.revokeObjectURL(link.href);
  downloadedSources.add(session.source);
}

const togglePlay = () => getElement("play").disabled || player.togglePlayback().catch(showError);

for (const kind of ["recording", "model"]) {
  const input = getElement(`${kind}-file`);
  getElement(`choose-${kind}`).onclick = () => input.click();
  input.onchange = () => {
    enqueueFiles([...input.files]);
    input.value = ""; // so that the same file can be chosen again
  };
}
getElement("example").onclick = () => fetchFile("cadence.flac").then((file) => enqueueFiles([file]), showError);
getElement("microphone").onclick = startMicrophone;
getElement("model").onchange = getElement("sensitivity").onchange = () => transcribeSource();
getElement("stop").onclick = () => session.stop();
getElement("play").onclick = togglePlay;
getElement("mode").onchange = () => (player.mode = getElement("mode").value);
getElement("zoom-in").onclick = () => roll.zoom(1.5);
getElement("zoom-out").onclick = () => roll.zoom(1 / 1.5);
getElement("download").onclick = () => downloadFile(toMidi(session.currentJob.transcription), ".mid");
getElement("download-csv").onclick = () => downloadFile(toCsv(session.currentJob.transcription.notes), ".notes.csv");
getElement("download-audio").onclick = () => downloadFile(session.source.toFile(), ".wav");
addGestures(getElement("roll"), roll, { seek: (seconds) => player.seek(seconds), togglePlay });

onbeforeunload = (event) => (hasUnsavedRecording() ? event.preventDefault() : undefined);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  enqueueFiles([...event.dataTransfer.files]);
};

player.mode = getElement("mode").value;
showSession();
