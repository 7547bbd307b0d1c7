// A line at the foot of the window, which goes away by itself.
import { $ } from "./dom.js";

const notice = $("#notice");
let timer;

export function announce(text, { failure = false } = {}) {
  notice.textContent = text;
  notice.classList.toggle("failure", failure);
  clearTimeout(timer);
  timer = setTimeout(() => notice.replaceChildren(), failure ? 10000 : 4000);
}

export function announceFailure(what, problem) {
  announce(`${what}: ${problem.message.replace(/^The /, "the ")}`, { failure: true });
}

export function clearFailure() {
  if (notice.classList.contains("failure")) notice.replaceChildren();
}
