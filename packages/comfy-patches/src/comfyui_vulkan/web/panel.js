// The Vulkan tab of ComfyUI's sidebar, and the notices that the page opens with.
// Everything from the server is inserted as text, never as markup.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const REFRESH_MS = 2000;
const COPIED_MS = 2000;
const STYLE = `
  .vulkan-panel { padding: 12px 16px; font-size: 13px; overflow-wrap: anywhere; user-select: text; }
  .vulkan-panel h3 { margin: 16px 0 6px; font-size: 14px; font-weight: 600; }
  .vulkan-panel p { margin: 0; }
  .vulkan-panel table { width: 100%; border-collapse: collapse; }
  .vulkan-panel td { padding: 2px 0; vertical-align: top; }
  .vulkan-panel td:first-child { width: 45%; padding-right: 8px; opacity: 0.7; }
  .vulkan-panel meter { display: block; width: 100%; }
  .vulkan-panel button { padding: 6px 12px; cursor: pointer; }
  .vulkan-panel textarea { width: 100%; height: 8em; margin-top: 8px; }
  .p-toast-detail { overflow-wrap: anywhere; }`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const group = (...children) => element("div", {}, ...children);
const remark = (title, text) => group(element("h3", {}, title), element("p", {}, text));

function table(title, rows) {
  const cells = (row) => element("tr", {}, ...row.map((cell) => element("td", {}, cell)));
  return rows.length ? group(element("h3", {}, title), element("table", {}, ...rows.map(cells))) : remark(title, "Nothing");
}

// Changes only what differs, as replacing a node clears the text that is selected in it.
function update(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (!shown.hasChildNodes() || shown.nodeName !== wanted.nodeName) return shown.replaceWith(wanted);
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  after.forEach((child, index) => (before[index] ? update(before[index], child) : shown.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const seconds = (value) => `${value.toFixed(2)} s`;
const largestFirst = (counts) => Object.entries(counts).sort((a, b) => b[1] - a[1]);

function describeDevice({ device, adapter, tier, precisions, vram_source }, { free, total, ours }) {
  const used = total - free;
  return table(`${device} ${adapter.name}`, [
    ["Driver", `${adapter.driver} ${adapter.driver_info}`],
    ["Tier", tier],
    ["Precisions", precisions],
    ["VRAM in use", group(`${size(used)} of ${size(total)}`, element("meter", { max: total, value: used }))],
    ["Held by ComfyUI", size(ours)],
    ["Free", `${size(free)}, from ${vram_source}`],
  ]);
}

function describeEngines({ device, engines }) {
  return table(`What multiplies each type of weight on ${device}`, Object.entries(engines));
}

function describeSelfTests({ device, self_tests }) {
  return table(`Self-tests of ${device}`, Object.entries(self_tests).map(([kind, test]) => [kind, test.summary]));
}

const ENDINGS = { finished: "finished in", cancelled: "cancelled after", failed: "failed after" };

function describePrompt(prompt) {
  const whole = prompt.on_cpu ? [["The whole prompt", prompt.on_cpu]] : [];
  return [
    table(`Last prompt: ${ENDINGS[prompt.outcome]} ${seconds(prompt.seconds)}`, [
      ...largestFirst(prompt.nodes).slice(0, 6).map(([node, time]) => [node, seconds(time)]),
      ["Uploaded", size(prompt.uploaded_bytes)],
      ["Spilled to RAM", size(prompt.spilled_bytes)],
    ]),
    table("Fell back to the CPU", [...whole, ...largestFirst(prompt.cpu)]),
    table("Computed again", largestFirst(prompt.recomputed)),
    table("Launches on the GPU", largestFirst(prompt.gpu)),
  ];
}

// Each part keeps its place when it is empty, so that `update` compares like with like.
function describe({ notices, report, memory, running, last_prompt, models_folder }) {
  return group(
    group(...notices.map(({ title, text }) => remark(title, text))),
    group(...report.devices.map((device, index) => describeDevice(device, memory[index]))),
    group(...running.map((node) => remark("A prompt is running", node))),
    group(...(last_prompt ? describePrompt(last_prompt) : [])),
    group(...report.devices.map(describeEngines)),
    remark("Models folder", models_folder),
    group(...report.devices.map(describeSelfTests)),
  );
}

const fetchStatus = async () => (await api.fetchApi("/vulkan/status")).json();

// It leaves out the notices and the models folder, whose paths hold the user's name.
async function copyReport({ target: button }) {
  const { report, memory, last_prompt } = await fetchStatus();
  const text = JSON.stringify({ ...report, memory, last_prompt }, null, 2);
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy report"), COPIED_MS);
  } catch {
    // Browsers withhold the clipboard from pages served over plain HTTP by another machine.
    const box = element("textarea", { value: text, readOnly: true });
    button.parentNode.replaceChildren(button, box);
    box.select();
  }
}

function render(container) {
  const body = group(group());
  const button = element("button", { onclick: copyReport }, "Copy report");
  container.replaceChildren(element("div", { className: "vulkan-panel" }, group(button), body));
  const refresh = async () => {
    const silent = () => group(remark("The server does not answer", "See the window or the log that it runs in."));
    const wanted = await fetchStatus().then(describe, silent);
    update(body.firstChild, wanted);
    if (body.isConnected) setTimeout(refresh, REFRESH_MS);
  };
  refresh();
}

app.registerExtension({
  name: "comfyui-vulkan.panel",
  async setup() {
    document.head.append(element("style", {}, STYLE));
    app.extensionManager.registerSidebarTab({
      id: "vulkan",
      icon: "pi pi-microchip",
      title: "Vulkan",
      label: "Vulkan",
      tooltip: "Vulkan device, memory and last prompt",
      type: "custom",
      render,
    });
    for (const { severity, title, text } of (await fetchStatus()).notices) {
      app.extensionManager.toast.add({ severity, summary: title, detail: text });
    }
  },
});
