// What the form shows, which follows from its mode and its model.
import { startAttachments } from "./attachments.js";
import { abilitiesOf, catalogue, defaultsOf, obstacle } from "./catalogue.js";
import { $, $$, setText } from "./dom.js";
import { control, form, inUse, offer, valueOf, writeFields } from "./fields.js";
import { clearProblem } from "./problems.js";
import { addRow, startRows } from "./rows.js";

const SHOWN_DEFAULTS = [
  "num_inference_steps", "guidance_scale", "guidance_scale_2", "density", "flow_shift", "fps", "drift_correction", "priority",
];
const model = control("model");

export const currentMode = () => form.elements.mode.value;

export function fillForm(mode, fields) {
  clearProblem();
  form.elements.mode.value = mode;
  writeFields({ model: model.value, ...fields });
  form.dispatchEvent(new Event("input"));
}

export function showForm() {
  offerChoices();
  const mode = currentMode();
  const abilities = abilitiesOf(model.value);
  if (mode === "storyboard" && !$("li", control("shots"))) beginStoryboard();
  for (const part of $$("[data-modes], [data-needs]", form)) {
    const { modes, needs } = part.dataset;
    const fitsMode = !modes || modes.split(" ").includes(mode);
    part.hidden = !fitsMode || Boolean(needs && !abilities[needs]);
  }
  if (!abilities.storyboard) {
    for (const cut of $$('[data-part="cut"]', form)) cut.value = "true";
  }
  setText($("#length-label"), mode === "extend" ? "Seconds to add" : "Seconds");
  const reason = catalogue.models.length ? obstacle(model.value) : "";
  setText($("#model-note"), reason && `${reason}. Its jobs wait until one is ready.`);
  showDefaults(mode);
  $$("details", form).forEach(countSettings);
}

function offerChoices() {
  const served = catalogue.models.map(({ id }) => id);
  const isFirstChoice = !model.value;
  offer(model, served);
  if (isFirstChoice) model.value = served.find((id) => !obstacle(id)) ?? served[0];
  for (const select of $$('[data-list="lora"] [data-part="name"]', form)) offer(select, catalogue.loras);
  $("#add-lora").hidden = !catalogue.loras.length;
  $("#no-loras").hidden = catalogue.loras.length > 0;
}

function beginStoryboard() {
  const first = addRow(control("shots"));
  $("textarea", first).value = control("prompt").value;
}

function showDefaults(mode) {
  const defaults = defaultsOf(model.value);
  for (const name of SHOWN_DEFAULTS) control(name).placeholder = defaults[name] ?? "";
  const followsSource = ["extend", "restyle"].includes(mode) || valueOf(control("input_reference"));
  control("size").placeholder = followsSource ? "automatic" : (defaults.size ?? "");
  control("seconds").placeholder = defaults.fps ? (defaults.num_frames / defaults.fps).toFixed(1) : "";
  if (mode === "restyle") control("seconds").placeholder = "all of it";
  control("output_fps").placeholder = valueOf(control("fps")) ?? defaults.fps ?? "";
}

// So that nothing takes effect unseen, from inside a closed fold.
function countSettings(fold) {
  const inputs = $$("[data-field], [data-part]", fold).filter((input) => !fold.contains(input.closest("li")));
  const count = inputs.filter(inUse).filter(valueOf).length + $$("li", fold).filter(inUse).length;
  const { dataset } = $("summary", fold);
  if (count) dataset.count = count;
  else delete dataset.count;
}

function useExample(text) {
  let input = control("prompt");
  if (currentMode() === "storyboard") {
    const shots = control("shots");
    input = $$("textarea", shots).find((prompt) => !prompt.value) ?? $("textarea", addRow(shots));
  }
  input.value = text;
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

export function startForm() {
  startAttachments(form);
  startRows(form);
  form.addEventListener("input", showForm);
  form.addEventListener("input", clearProblem);
  for (const example of $$("#demo button")) example.onclick = () => useExample(example.textContent);
  $("#clear").onclick = () => fillForm(currentMode(), {});
  showForm();
}
