import { call, showProblem } from "./http.js";
import { refreshJobs } from "./jobs.js";
import { watch } from "./live.js";

const form = document.querySelector("#form");
const inputs = form.elements;
let models = [];

function showDefaults() {
  const model = models.find(({ id }) => id === inputs.model.value);
  const { size, num_frames, fps, num_inference_steps } = model.defaults;
  inputs.size.placeholder = size;
  inputs.seconds.placeholder = (num_frames / fps).toFixed(1);
  inputs.num_inference_steps.placeholder = num_inference_steps;
  inputs.prompt.placeholder = model.id.startsWith("demo") ? "a red ball moving left on a black background" : "";
  const both = model.tasks.includes("first and last");
  for (const [input, used] of [[inputs.input_reference, both || model.tasks.includes("image")], [inputs.last_image, both]]) {
    input.parentElement.hidden = input.disabled = !used;
  }
}

async function refreshStatus() {
  const [served, workers] = await Promise.all([call("v1/models"), call("v1/workers")]);
  if (served.data.map(({ id }) => id).join() !== models.map(({ id }) => id).join()) {
    models = served.data;
    inputs.model.replaceChildren(...models.map(({ id }) => new Option(id, id)));
    showDefaults();
  }
  const states = workers.data.map((worker) => `${worker.model} on ${worker.device}: ${worker.video_id ? "busy" : worker.state}`);
  return states.join(" · ") || "No worker is running.";
}

async function poll() {
  const status = document.querySelector("#status");
  try {
    if (!document.hidden) [status.textContent] = await Promise.all([refreshStatus(), refreshJobs()]);
  } catch {
    status.textContent = "The server cannot be reached.";
  }
  setTimeout(poll, 1000);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

inputs.model.onchange = showDefaults;

form.onsubmit = (event) => {
  event.preventDefault();
  showProblem();
  call("v1/videos", { method: "POST", body: new FormData(form) }).then(refreshJobs).catch(showProblem);
};

document.querySelector("#go-live").onclick = async () => {
  if (!form.reportValidity()) return;
  showProblem();
  const fields = {};
  for (const [name, value] of new FormData(form)) {
    if (value instanceof File ? value.size : value) fields[name] = value instanceof File ? await asDataUrl(value) : value;
  }
  watch(fields);
};

poll();
