// Displays the state of a Session: its messages, its progress and the buttons that apply.

import { Microphone } from "./microphone.js";

const getElement = (id) => document.getElementById(id);

function formatStatus({ state, source, transcription: { notes, seconds } }) {
  const countText = notes.length === 1 ? "1 note" : `${notes.length || "no"} notes`;
  const summary = `${countText} in ${seconds.toFixed(1)} s`;
  return {
    loading: "Loading the model…",
    opening: source.isLive ? "Waiting for audio…" : `Opening ${source.name}…`,
    running: `${source.isLive ? "Listening" : "Transcribing"}: ${summary}`,
    stopped: `Stopped at ${Math.floor(seconds)} of ${Math.round(source.duration)} s, with ${countText}`,
    finished: `Found ${summary}`,
  }[state];
}

/** Set the text of a live region, which is hidden while empty. A screen reader announces each assignment. */
function showMessage(id, text) {
  const element = getElement(id);
  element.hidden = !text;
  if (element.textContent !== text) element.textContent = text;
}

export function showStatus({ currentJob, pendingJob, source, error, wasCancelled, isBusy }) {
  const job = pendingJob ?? currentJob;
  const cancelText = wasCancelled && (currentJob ? "Cancelled. The previous notes are kept." : "Cancelled.");
  showMessage("error", error?.message ?? "");
  showMessage("warning", [cancelText, source?.warning].filter(Boolean).join(" "));
  getElement("title").textContent = (currentJob ?? pendingJob)?.source.name ?? "No recording yet";
  getElement("status").textContent = job ? formatStatus(job) : "WAV, FLAC, MP3, M4A or Ogg";
  getElement("invitation").hidden = Boolean(job);

  const hasProgress = job?.state === "running" && !source.isLive;
  getElement("progress").hidden = !hasProgress;
  getElement("progress").value = hasProgress ? job.transcription.seconds / source.duration : 0;

  getElement("stop").hidden = !isBusy;
  getElement("downloads").hidden = isBusy;
  getElement("download").disabled = getElement("download-csv").disabled = !currentJob?.transcription.notes.length;
  getElement("download-audio").hidden = !(currentJob?.source instanceof Microphone);
  getElement("play").disabled = isBusy || !currentJob;
  getElement("microphone").disabled = Boolean(source?.isLive || currentJob?.source.isLive);
}
