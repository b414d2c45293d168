// The Vulkan tab of ComfyUI's sidebar. Everything from the server is inserted as text, never as markup.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const REFRESH_MS = 2000;
const STYLE = `
  .vulkan-panel { padding: 12px 16px; font-size: 13px; overflow-wrap: anywhere; }
  .vulkan-panel h3 { margin: 16px 0 6px; font-size: 14px; font-weight: 600; }
  .vulkan-panel table { width: 100%; border-collapse: collapse; }
  .vulkan-panel td { padding: 2px 0; vertical-align: top; }
  .vulkan-panel td:first-child { width: 45%; padding-right: 8px; opacity: 0.7; }
  .vulkan-panel meter { width: 100%; }
  .vulkan-panel button { padding: 6px 12px; cursor: pointer; }
  .vulkan-panel textarea { width: 100%; height: 8em; margin-top: 8px; }`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function section(title, rows) {
  const cells = (row) => element("tr", {}, ...row.map((cell) => element("td", {}, cell)));
  return [element("h3", {}, title), rows.length ? element("table", {}, ...rows.map(cells)) : "Nothing"];
}

const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const seconds = (value) => `${value.toFixed(2)} s`;
const largestFirst = (counts) => Object.entries(counts).sort((a, b) => b[1] - a[1]);

function describeDevice({ device, adapter, tier, precisions, vram_source }, { free, total, ours }) {
  return section(`${device} ${adapter.name}`, [
    ["Driver", `${adapter.driver} ${adapter.driver_info}`],
    ["Tier", tier],
    ["Precisions", precisions],
    ["VRAM in use", element("meter", { max: total, value: total - free })],
    ["Held by ComfyUI", size(ours)],
    ["Free", `${size(free)} of ${size(total)}, from ${vram_source}`],
  ]);
}

function describeSelfTests({ device, self_tests }) {
  return section(`Self-tests of ${device}`, Object.entries(self_tests).map(([kind, test]) => [kind, test.summary]));
}

function describePrompt(prompt) {
  return [
    ...section(`Last prompt: ${seconds(prompt.seconds)}`, [
      ...largestFirst(prompt.nodes).slice(0, 6).map(([node, time]) => [node, seconds(time)]),
      ["Uploaded", size(prompt.uploaded_bytes)],
      ["Spilled to RAM", size(prompt.spilled_bytes)],
    ]),
    ...section("Fell back to the CPU", largestFirst(prompt.cpu)),
    ...section("Computed again", largestFirst(prompt.recomputed)),
    ...section("Launches on the GPU", largestFirst(prompt.gpu)),
  ];
}

function describe({ report, memory, last_prompt }) {
  if (!report.devices.length) return [element("h3", {}, "Running on the CPU"), report.problem];
  const devices = report.devices.flatMap((device, index) => describeDevice(device, memory[index]));
  return [...devices, ...(last_prompt ? describePrompt(last_prompt) : []), ...report.devices.flatMap(describeSelfTests)];
}

const fetchStatus = async () => (await api.fetchApi("/vulkan/status")).json();

async function copyReport({ target: button }) {
  const text = JSON.stringify((await fetchStatus()).report, null, 2);
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    // Browsers withhold the clipboard from pages served over plain HTTP by another machine.
    const box = element("textarea", { value: text, readOnly: true });
    button.replaceWith(box);
    box.select();
  }
}

function render(container) {
  const body = element("div", {});
  const button = element("button", { onclick: copyReport }, "Copy report");
  container.replaceChildren(element("div", { className: "vulkan-panel" }, element("style", {}, STYLE), button, body));
  const refresh = async () => {
    try {
      body.replaceChildren(...describe(await fetchStatus()));
    } catch {
      body.replaceChildren(element("h3", {}, "The server does not answer"));
    }
    if (body.isConnected) setTimeout(refresh, REFRESH_MS);
  };
  refresh();
}

app.registerExtension({
  name: "comfyui-vulkan.panel",
  setup() {
    app.extensionManager.registerSidebarTab({
      id: "vulkan",
      icon: "pi pi-microchip",
      title: "Vulkan",
      label: "Vulkan",
      tooltip: "Vulkan device, memory and last prompt",
      type: "custom",
      render,
    });
  },
});
