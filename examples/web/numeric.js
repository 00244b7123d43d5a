// Equivalents of the NumPy functions that the piano's modules need.

export const createRange = (start, end) => Array.from({ length: end - start }, (_, i) => start + i);
export const computeSum = (values) => values.reduce((sum, value) => sum + value, 0);
export const computeMean = (values) => computeSum(values) / values.length;

export const computeWeightedMean = (values, weights) =>
  computeSum(values.map((value, i) => value * weights[i])) / computeSum(weights);

/** Return the number of leading `items` that satisfy `predicate`, by binary search. No later item may satisfy it. */
export function findPartitionPoint(items, predicate) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (predicate(items[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Round `seconds` to 4 decimals, with ties to even. */
export function roundTime(seconds) {
  const scaled = seconds * 1e4;
  return (scaled % 1 === 0.5 ? 2 * Math.round(scaled / 2) : Math.round(scaled)) / 1e4;
}

/** Return the magnitudes of the real FFT of `samples` under a Hann window. Their length must be a power of 2. */
export function computeSpectrum(samples) {
  const size = samples.length;
  const [real, imaginary] = [new Float64Array(size), new Float64Array(size)];
  for (let i = 0; i < size; i++) {
    let reversedIndex = 0;
    for (let bit = 1; bit < size; bit *= 2) reversedIndex = 2 * reversedIndex + (i & bit ? 1 : 0);
    real[reversedIndex] = samples[i] * Math.sin((Math.PI * i) / (size - 1)) ** 2;
  }
  for (let half = 1; half < size; half *= 2) {
    for (let k = 0; k < half; k++) {
      const [cosine, sine] = [Math.cos((-Math.PI * k) / half), Math.sin((-Math.PI * k) / half)];
      for (let i = k, j = k + half; j < size; i += 2 * half, j += 2 * half) {
        const productReal = real[j] * cosine - imaginary[j] * sine;
        const productImaginary = real[j] * sine + imaginary[j] * cosine;
        real[j] = real[i] - productReal;
        imaginary[j] = imaginary[i] - productImaginary;
        real[i] += productReal;
        imaginary[i] += productImaginary;
      }
    }
  }
  return Array.from({ length: size / 2 + 1 }, (_, bin) => Math.hypot(real[bin], imaginary[bin]));
}
