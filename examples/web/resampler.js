const HALF_TAPS = 16; // half the filter length, at the lower of the two sample rates

/** Resamples a stream with a windowed-sinc filter, without a time shift. */
export class Resampler {
  #inputRate;
  #outputRate;
  #filterRadius;
  #buffer;
  #phase = 0; // the fractional part of the next output sample's position, in units of 1 / #outputRate
  #kernels = []; // by phase

  constructor(inputRate, outputRate) {
    this.#inputRate = inputRate;
    this.#outputRate = outputRate;
    this.#filterRadius = Math.ceil(HALF_TAPS * Math.max(inputRate / outputRate, 1));
    this.#buffer = new Float32Array(this.#filterRadius);
  }

  push(samples) {
    if (this.#inputRate === this.#outputRate) return samples;
    const input = new Float32Array(this.#buffer.length + samples.length);
    input.set(this.#buffer);
    input.set(samples, this.#buffer.length);
    const output = [];
    let start = 0;
    while (start + 2 * this.#filterRadius < input.length) {
      const kernel = (this.#kernels[this.#phase] ??= this.#computeKernel());
      let sum = 0;
      for (let i = 0; i < kernel.length; i++) sum += input[start + i] * kernel[i];
      output.push(sum);
      start += Math.floor((this.#phase + this.#inputRate) / this.#outputRate);
      this.#phase = (this.#phase + this.#inputRate) % this.#outputRate;
    }
    this.#buffer = input.slice(start);
    return Float32Array.from(output);
  }

  #computeKernel() {
    const cutoff = 0.97 * Math.min(this.#outputRate / this.#inputRate, 1);
    return Float32Array.from({ length: 2 * this.#filterRadius + 1 }, (_, i) => {
      const angle = Math.PI * (i - this.#filterRadius - this.#phase / this.#outputRate) || 1e-9;
      return (Math.sin(cutoff * angle) / angle) * Math.cos(angle / (2 * this.#filterRadius)) ** 2;
    });
  }
}
