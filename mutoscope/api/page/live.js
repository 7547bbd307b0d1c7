// The live view: fragmented MP4 from the WebSocket into Media Source Extensions, paced by the playhead.
const video = document.querySelector("#live");
const status = document.querySelector("#live-status");
const steer = document.querySelector("#steer");
const LEAD_MS = 1000;
const KEPT_SECONDS = 30;
let current;

function codecOf(bytes) {
  const at = new TextDecoder("latin1").decode(bytes.subarray(0, 2000)).indexOf("avcC") + 5;
  return `avc1.${[...bytes.subarray(at, at + 3)].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

// Returns a function that takes each chunk, and then null.
function player() {
  const source = new (window.MediaSource ?? window.ManagedMediaSource)();
  const waiting = [];
  let buffer;
  function pump() {
    if (source.readyState !== "open" || buffer?.updating || !waiting.length) return;
    if (waiting[0] === null) return source.endOfStream();
    buffer ??= Object.assign(source.addSourceBuffer(`video/mp4; codecs="${codecOf(waiting[0])}"`), { onupdateend: pump });
    const played = buffer.buffered.length ? video.currentTime - buffer.buffered.start(0) : 0;
    if (played > 2 * KEPT_SECONDS) buffer.remove(0, video.currentTime - KEPT_SECONDS);
    else buffer.appendBuffer(waiting.shift());
  }
  source.onsourceopen = pump;
  URL.revokeObjectURL(video.src);
  video.disableRemotePlayback = true;
  video.src = URL.createObjectURL(source);
  video.play().catch(() => {}); // it is interrupted when another stream takes over
  return (chunk) => {
    waiting.push(chunk);
    pump();
  };
}

function enable(on) {
  for (const element of steer.elements) element.disabled = !on;
}

export function watch(fields) {
  current?.close();
  const socket = (current = new WebSocket(new URL("v1/realtime/video", location.href).href.replace(/^http/, "ws")));
  const send = (type, more) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify({ type, ...more }));
  const append = player();
  const prompts = new Map();
  let [showing, ending] = [fields.prompt, "The connection was lost."];
  const handlers = {
    "video.start": () => enable(true),
    "session.queued": ({ queue_position }) => (status.textContent = `Number ${queue_position} in the queue`),
    "video.chunk_metadata": ({ started_event_ids, transport_chunk_index }) => {
      showing = prompts.get(started_event_ids.at(-1)) ?? showing;
      if (started_event_ids.length || !transport_chunk_index) status.textContent = `Live: ${showing}`;
    },
    "session.done": () => (ending = "Ended. The recording is in the gallery."),
    error: ({ message, fatal }) => (fatal ? (ending = message) : (status.textContent = message)),
  };
  const pacer = setInterval(() => send("session.playback", { position_seconds: video.currentTime }), 150);

  status.textContent = "Starting…";
  steer.elements.prompt.value = fields.prompt;
  socket.binaryType = "arraybuffer";
  socket.onopen = () => send("session.start", { ...fields, streaming_pacing: { enabled: true, max_lead_ms: LEAD_MS } });
  socket.onmessage = ({ data }) => {
    if (typeof data !== "string") return append(new Uint8Array(data));
    const message = JSON.parse(data);
    handlers[message.type]?.(message);
  };
  socket.onclose = () => {
    clearInterval(pacer);
    if (socket !== current) return;
    append(null);
    enable(false);
    status.textContent = ending;
  };
  steer.onsubmit = (event) => {
    event.preventDefault();
    const [event_id, prompt] = [`prompt-${prompts.size}`, steer.elements.prompt.value];
    prompts.set(event_id, prompt);
    send("session.interaction", { interaction: { event_id, event: { prompt } } });
  };
  document.querySelector("#stop").onclick = () => send("session.stop");
}
