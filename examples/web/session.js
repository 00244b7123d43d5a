import { Job } from "./job.js";

/** The page's jobs. A new job is pending, and replaces the current one only once it has transcribed a block. */
export class Session {
  currentJob = null;
  pendingJob = null;
  error = null;
  wasCancelled = false; // whether Stop cancelled the latest pending job
  #callbacks;

  /**
   * `confirmReplace(job)` may reject a job that is ready, and `onReplace(job, previousJob)` follows its acceptance.
   * `onRollback(currentJob)` follows the loss of a pending job, and `onChange()` any change of state.
   */
  constructor(callbacks) {
    this.#callbacks = callbacks;
  }

  /** The most recently requested source, or undefined. */
  get source() {
    return (this.pendingJob ?? this.currentJob)?.source;
  }

  get isBusy() {
    return Boolean(this.pendingJob || this.currentJob?.isActive);
  }

  setError(error) {
    this.error = error;
    this.wasCancelled = false;
    this.#callbacks.onChange();
  }

  async startJob(source, settings) {
    const job = new Job(source, settings);
    this.#setJobs(this.currentJob, job);
    this.setError(null);
    try {
      await job.run(() => {
        if (job === this.pendingJob && job.state === "running") this.#commit();
        this.#callbacks.onChange();
      });
    } catch (error) {
      if (job === this.pendingJob || job === this.currentJob) this.error = error;
      if (job === this.pendingJob) this.#rollBack();
      else if (job === this.currentJob) source.close();
    }
    this.#callbacks.onChange();
  }

  /** End the microphone's capture, whose remaining audio is still transcribed, and abort the jobs on other sources. */
  stop() {
    const liveSource = [this.pendingJob?.source, this.currentJob?.source].find((source) => source?.isLive);
    liveSource?.close();
    if (this.currentJob?.source !== liveSource) this.currentJob?.abort();
    if (this.pendingJob && this.pendingJob.source !== liveSource) {
      this.#rollBack();
      this.wasCancelled = true;
    }
    this.#callbacks.onChange();
  }

  #commit() {
    const previousJob = this.currentJob;
    if (!this.#callbacks.confirmReplace(this.pendingJob)) return this.#rollBack();
    this.#setJobs(this.pendingJob, null);
    this.#callbacks.onReplace(this.currentJob, previousJob);
  }

  #rollBack() {
    this.#setJobs(this.currentJob, null);
    if (this.currentJob) this.#callbacks.onRollback(this.currentJob);
  }

  /** Set both jobs. Abort each job that is thereby dropped, and close its source unless the others use it. */
  #setJobs(currentJob, pendingJob) {
    for (const job of [this.currentJob, this.pendingJob]) {
      if (!job || job === currentJob) continue;
      job.abort();
      if (job.source !== currentJob?.source && job.source !== pendingJob?.source) job.source.close();
    }
    Object.assign(this, { currentJob, pendingJob });
  }
}
