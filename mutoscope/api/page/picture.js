// What stands for a job that has ended: its video, a still of it, or why there is neither.
import { element } from "./dom.js";
import { inFormsWords } from "./problems.js";
import { hasFile, pathOf } from "./videos.js";
import { capitalised } from "./words.js";

export function pictureOf(video) {
  if (!hasFile(video)) {
    const reason = element("p", { className: "problem" }, inFormsWords(video.error?.message ?? ""));
    return element("div", { className: "screen no-video" }, element("p", {}, capitalised(video.status)), reason);
  }
  const file = `${pathOf(video)}/content`;
  const still = `${file}?variant=thumbnail`;
  const format = video.output_format;
  if (["mp4", "webm"].includes(format)) return player(file, still);
  const src = ["gif", "webp"].includes(format) ? file : still; // no browser plays ProRes, or a zip of frames
  return element("img", { className: "screen", loading: "lazy", alt: "", src });
}

// The browser's controls would cover much of the still, so they come only once it plays.
function player(src, poster) {
  const video = element("video", { className: "screen", loop: true, playsInline: true, preload: "none", poster, src });
  const play = element("button", { className: "play" });
  play.setAttribute("aria-label", "Play");
  play.onclick = () => video.play().catch(() => {}); // its controls then show that it cannot
  video.onplay = () => {
    video.controls = true;
    if (play === document.activeElement) video.focus();
    play.remove();
  };
  return element("div", { className: "player" }, video, play);
}
