// The model selector and the sensitivity slider.

import { validateModel } from "./engine.js";
import { fetchFile } from "./server.js";

const modelSelect = document.getElementById("model");
const sensitivitySlider = document.getElementById("sensitivity");
const modelFiles = new Map(); // <option> element -> ONNX file, once fetched or opened

function showSensitivity() {
  document.getElementById("sensitivity-value").value = sensitivitySlider.valueAsNumber.toFixed(2);
}

async function loadModel(option, signal) {
  if (!modelFiles.has(option)) modelFiles.set(option, await fetchFile(`models/${option.value}.onnx`, signal));
  return modelFiles.get(option);
}

export function getSettings() {
  const [modelOption] = modelSelect.selectedOptions;
  const sensitivity = sensitivitySlider.valueAsNumber;
  const isPianoModel = modelOption.hasAttribute("data-piano");
  return { modelOption, sensitivity, isPianoModel, loadModel: (signal) => loadModel(modelOption, signal) };
}

/** Set the controls to `settings`, a result of getSettings. */
export function restoreSettings({ modelOption, sensitivity }) {
  modelOption.selected = true;
  sensitivitySlider.value = sensitivity;
  showSensitivity();
}

/** Add the model in `file` to the selector and select it. Reject without a change if it is invalid. */
export async function addModel(file) {
  await validateModel(file);
  const option = new Option(file.name);
  modelFiles.set(option, file);
  modelSelect.add(option);
  option.selected = true;
}

sensitivitySlider.oninput = showSensitivity;
showSensitivity();
