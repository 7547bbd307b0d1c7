// Plays a stream of fragmented MP4, through Media Source Extensions.

const KEPT_SECONDS = 30;

export class Mp4Player {
  static format = "m4s";
  static isSupported = Boolean(window.MediaSource?.isTypeSupported('video/mp4; codecs="avc1.64001f"'));
  #video;
  #source = new MediaSource();
  #buffer = null;
  #waiting = [];
  #hasEnded = false;

  constructor(video) {
    this.#video = video;
    this.#source.onsourceopen = () => this.#pump();
    URL.revokeObjectURL(video.src);
    video.controls = false;
    video.src = URL.createObjectURL(this.#source);
    this.#play();
  }

  get position() {
    return this.#video.currentTime;
  }

  add(chunk) {
    this.#waiting.push(chunk);
    this.#pump();
  }

  skipTo(seconds) {
    this.#video.currentTime = seconds;
    this.#play();
  }

  // What has come still plays out.
  end() {
    this.#hasEnded = true;
    this.#pump();
  }

  #play() {
    this.#video.play().catch((error) => {
      if (error.name === "NotAllowedError") this.#video.controls = true; // the browser wants a tap first
    });
  }

  #pump() {
    if (this.#source.readyState !== "open" || this.#buffer?.updating) return;
    if (!this.#waiting.length) {
      if (this.#hasEnded && this.#buffer) this.#source.endOfStream();
      return;
    }
    if (!this.#buffer) {
      this.#buffer = this.#source.addSourceBuffer(`video/mp4; codecs="${codecOf(this.#waiting[0])}"`);
      this.#buffer.onupdateend = () => this.#pump();
    }
    const { buffered } = this.#buffer;
    const played = buffered.length ? this.position - buffered.start(0) : 0;
    if (played > 2 * KEPT_SECONDS) this.#buffer.remove(0, this.position - KEPT_SECONDS);
    else this.#buffer.appendBuffer(this.#waiting.shift());
  }
}

// The profile and level are the three bytes after the avcC box's version.
function codecOf(header) {
  const at = new TextDecoder("latin1").decode(header.subarray(0, 2000)).indexOf("avcC") + 5;
  const digits = [...header.subarray(at, at + 3)].map((byte) => byte.toString(16).padStart(2, "0"));
  return `avc1.${digits.join("")}`;
}
