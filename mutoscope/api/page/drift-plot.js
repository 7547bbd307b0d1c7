// A report's drift as small charts, the same six that `--plot` draws.
import { element } from "./dom.js";

const PANELS = {
  drift: "Drift of tracked points",
  colour: "Colour",
  contrast: "Contrast",
  sharpness: "Sharpness",
  motion: "Motion",
  seam_jump: "Jump at the seam",
};
const CHANNELS = ["red", "green", "blue"];
const BOX = { left: 32, top: 6, width: 190, height: 78 };
const MOST_DOTS = 30;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function driftPlots(clips) {
  const figures = Object.entries(PANELS).map(([name, title]) => {
    const caption = element("figcaption", { className: "quiet" }, title);
    return element("figure", {}, caption, chart(clips, name, title));
  });
  return element("div", { className: "plots" }, ...figures);
}

// The scale is never so fine that a steady video would look as if it wandered.
function limits(name, values) {
  const high = Math.ceil(1.1 * Math.max(...values, 1));
  if (name !== "drift") return [0, high];
  return [Math.floor(Math.min(...values, -10)), Math.max(high, 10)];
}

function chart(clips, name, title) {
  const { left, top, width, height } = BOX;
  const [low, high] = limits(name, clips.flatMap((clip) => clip[name] ?? []));
  const step = width / clips.length;
  const x = (index) => left + step * (index + 0.5);
  const y = (value) => top + (height * (high - value)) / (high - low);
  const text = (atX, atY, anchor, words) => shape("text", { x: atX, y: atY, "text-anchor": anchor }, String(words));

  const svg = shape("svg", { viewBox: "0 0 226 102", role: "img", "aria-label": `${title}, from ${low} to ${high}` });
  clips.forEach((clip, index) => {
    if (clip.strays) svg.append(shape("rect", { class: "strays", x: left + step * index, y: top, width: step, height }));
  });
  svg.append(
    shape("rect", { class: "frame", x: left, y: top, width, height }),
    text(left - 4, top + 8, "end", high),
    text(left - 4, top + height, "end", low),
    text(left, top + height + 14, "start", `clip ${clips[0].clip}`),
    text(left + width, top + height + 14, "end", clips.at(-1).clip),
  );

  const channels = Array.isArray(clips[0][name]) ? CHANNELS : [""];
  channels.forEach((channel, number) => {
    const points = clips.flatMap((clip, index) => {
      const value = [clip[name]].flat()[number] ?? null;
      return value === null ? [] : [[x(index), y(value)]];
    });
    const line = shape("polyline", { points: points.join(" ") });
    const dots = clips.length > MOST_DOTS ? [] : points.map(([cx, cy]) => shape("circle", { cx, cy, r: 1.2 }));
    svg.append(shape("g", { class: `series ${channel}` }, line, ...dots));
  });
  return svg;
}
