// Plays a stream of JPEG frames on a canvas, where a browser has no Media Source Extensions.
import { pause } from "./dom.js";

export class JpegPlayer {
  static format = "jpeg";
  static #current = null; // which alone may draw
  #canvas;
  #fps;
  #waiting = [];
  #played = 0; // frames
  #isPlaying = false;

  constructor(canvas, fps) {
    JpegPlayer.#current = this;
    this.#canvas = canvas;
    this.#fps = fps;
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
  }

  get position() {
    return this.#played / this.#fps;
  }

  add(chunk) {
    this.#waiting.push(chunk);
    if (!this.#isPlaying) this.#play();
  }

  skipTo(seconds) {
    const frames = Math.floor(seconds * this.#fps) - this.#played;
    this.#played += this.#waiting.splice(0, frames).length;
  }

  end() {}

  // Until it runs dry. Frames are due by the clock, so that the time taken to decode them does not add up.
  async #play() {
    this.#isPlaying = true;
    let due = performance.now();
    while (this.#waiting.length) {
      const chunk = this.#waiting.shift();
      this.#played += 1;
      await this.#draw(chunk);
      due = Math.max(due + 1000 / this.#fps, performance.now());
      await pause(due - performance.now());
    }
    this.#isPlaying = false;
  }

  async #draw(chunk) {
    const image = await createImageBitmap(new Blob([chunk], { type: "image/jpeg" }));
    const canvas = this.#canvas;
    if (JpegPlayer.#current === this) {
      if (canvas.width !== image.width) canvas.width = image.width;
      if (canvas.height !== image.height) canvas.height = image.height;
      canvas.getContext("2d").drawImage(image, 0, 0);
    }
    image.close();
  }
}
