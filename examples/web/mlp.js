// Runs the zoo's multilayer perceptrons, as keras_notes/analysis/mlp.py does.

import encodedWeights from "./weights/index.js"; // written by build.js

const decodedWeights = {}; // by name: each layer's row-major (input, output) kernel, then its bias

const decodeArray = (base64) => Float32Array.from(new Float16Array(Uint8Array.fromBase64(base64).buffer));

/** Return the sigmoid outputs of the MLP `name` for one row of `features`. */
export function computeProbabilities(name, features) {
  const weights = (decodedWeights[name] ??= encodedWeights[name].map(decodeArray));
  let inputs = Float32Array.from(features);
  for (let index = 0; index < weights.length; index += 2) {
    const [kernel, outputs] = [weights[index], weights[index + 1].slice()];
    for (let i = 0; i < inputs.length; i++) {
      const input = inputs[i];
      if (index > 0 && input <= 0) continue; // the previous layer's ReLU
      for (let j = 0; j < outputs.length; j++) outputs[j] += input * kernel[i * outputs.length + j];
    }
    inputs = outputs;
  }
  return Array.from(inputs, (logit) => 1 / (1 + Math.exp(-logit)));
}
