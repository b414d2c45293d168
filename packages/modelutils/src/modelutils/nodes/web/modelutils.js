// Makes the modelutils nodes show only the options that have an effect, explain them, and display their reports.
// Widgets are hidden, never removed or reordered: a saved workflow lists their values by place.

import { app } from "../../scripts/app.js";

const WIDTH = 420;
const WIDE = 900; // for a report with tables or a listing
const TEXT = { line: 15, character: 6.2, margin: 34 }; // in pixels, to guess the height of a text before it is drawn
const MOST_LINES = 22; // of a report, before it scrolls

const STYLE = `
.modelutils-panel { display: flex; flex-direction: column; font: 12px/15px sans-serif; color: var(--input-text); }
.modelutils-panel p { margin: 0 0 4px; overflow-wrap: anywhere; }
.modelutils-about { opacity: 0.8; }
.modelutils-report { overflow: auto; user-select: text; }
.modelutils-report:not(:empty) { padding: 6px; border-radius: 6px; background: var(--comfy-input-bg); }
.lg-node .modelutils-report { max-height: 430px; } /* a node that Vue draws grows with its contents */
.modelutils-note { color: #e8a33d; }
.modelutils-panel pre { margin: 0; font: 11px/15px monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
.modelutils-panel table { margin: 6px 0; border-collapse: collapse; white-space: nowrap; }
.modelutils-panel caption { text-align: left; font-weight: bold; }
.modelutils-panel tr { border-bottom: 1px solid var(--border-color); }
.modelutils-panel :is(th, td) { padding: 1px 10px 1px 0; text-align: right; }
.modelutils-panel :is(th, td):first-child { text-align: left; }`;

/** Strings among the children become text, never markup: reports quote strangers' files. */
function element(tag, children = [], className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function table([title, [head, ...body]]) {
  const row = (cells, tag) => element("tr", cells.map((cell) => element(tag, [cell])));
  return element("table", [element("caption", [title]), row(head, "th"), ...body.map((cells) => row(cells, "td"))]);
}

/** ComfyUI rounds a typed number to the step of the arrows. Keep all of it, and show as many digits as it has. */
function keepDigits(widget) {
  widget.options.round = 0;
  if (typeof widget.value !== "number") return;
  widget.value = Number(widget.value.toPrecision(15)); // stepping leaves such as 0.30000000000000004
  let digits = 2;
  while (digits < 20 && Number(widget.value.toFixed(digits)) !== widget.value) digits++;
  widget.options.precision = digits;
}

let panels = 0;

class ToolNode {
  constructor(node, definition) {
    this.node = node;
    const inputs = { ...definition.input.required, ...definition.input.optional };
    this.options = node.widgets
      .filter((widget) => widget.name in inputs)
      .map((widget) => {
        const [type, settings] = inputs[widget.name];
        return { widget, type, advanced: settings.advanced, initial: widget.value, ...settings.modelutils };
      });
    this.description = definition.description;
    this.reportLines = [];

    this.more = node.addWidget("button", "more options", null, () => this.toggle(), { canvasOnly: true });
    this.about = element("div", [], "modelutils-about");
    this.report = element("div", [], "modelutils-report");
    const panel = element("div", [this.about, this.report], "modelutils-panel");
    // Vue keeps the element of any earlier node that had this number and a widget of this name.
    const added = node.addDOMWidget(`modelutils${++panels}`, "modelutils", panel, { getMinHeight: () => this.panelHeight() });
    for (const widget of [this.more, added]) widget.serialize = widget.options.serialize = false;

    for (const { widget } of this.options) onCall(widget, "callback", () => this.update());
    onCall(node, "onConfigure", () => this.update());
    onCall(node, "onConnectionsChange", () => this.update());
    onCall(node, "onExecuted", (output) => this.show(output));
    node.size[0] = WIDTH;
    this.update();
  }

  toggle() {
    this.node.showAdvanced = !this.node.showAdvanced;
    this.update();
  }

  isLinked(name) {
    return this.node.inputs.some((input) => input.widget?.name === name && input.link != null);
  }

  /** The options that no chosen variant uses, the meanings of those that one does, and the variants' descriptions. */
  chosen() {
    const idle = new Set();
    const meanings = {};
    const descriptions = [];
    for (const { widget, variants } of this.options) {
      if (!variants || idle.has(widget.name) || this.isLinked(widget.name)) continue;
      const { uses = {}, description } = variants[widget.value] ?? {};
      const governed = Object.values(variants).flatMap((variant) => Object.keys(variant.uses));
      for (const name of governed) if (!(name in uses)) idle.add(name);
      Object.assign(meanings, uses);
      if (description) descriptions.push([widget.value, description]);
    }
    return { idle, meanings, descriptions };
  }

  update() {
    const { idle, meanings, descriptions } = this.chosen();
    const values = Object.fromEntries(this.options.map(({ widget }) => [widget.name, widget.value]));
    let foldable = false;
    for (const { widget, type, advanced, initial, after } of this.options) {
      if (type === "FLOAT") keepDigits(widget);
      // What the user has set stays in sight, since it may still be refused or come into effect.
      const set = widget.value !== initial || this.isLinked(widget.name);
      const waiting = after && values[after] === "none" && !this.isLinked(after);
      const needless = !set && Boolean(idle.has(widget.name) || waiting);
      const meaning = idle.has(widget.name) ? "not used" : meanings[widget.name];
      widget.label = meaning ? `${widget.name}: ${meaning}${widget.value === "" ? " (auto)" : ""}` : widget.name;
      widget.options.hidden = needless; // for the nodes that Vue draws, which fold advanced options by themselves
      widget.hidden = needless || Boolean(advanced && !set && !this.node.showAdvanced);
      foldable ||= advanced && !set && !needless;
    }
    this.more.hidden = !foldable;
    this.more.label = this.node.showAdvanced ? "fewer options" : "more options";
    const paragraphs = descriptions.map(([name, text]) => element("p", [element("b", [`${name}: `]), text]));
    this.about.replaceChildren(element("p", [this.description]), ...paragraphs);
    this.fit();
  }

  show(output) {
    const [report] = output?.modelutils ?? [];
    if (!report) return;
    const { headline, lines, listing, tables, written } = report;
    this.report.replaceChildren(
      ...(headline ? [element("p", [element("b", [headline])])] : []),
      ...lines.map((line) => element("p", [line], line.startsWith("note:") ? "modelutils-note" : "")),
      ...(listing ? [element("pre", [listing])] : []),
      ...tables.map(table),
    );
    const long = Boolean(listing || tables.length);
    if (long && !this.reportLines.length) this.node.setSize([Math.max(this.node.size[0], WIDE), this.node.size[1]]);
    this.reportLines = long ? Array(MOST_LINES).fill("") : [headline, ...lines];
    this.fit();
    announce(written);
  }

  panelHeight() {
    const perLine = (this.node.size[0] - TEXT.margin) / TEXT.character;
    const count = (texts) => texts.reduce((sum, text) => sum + Math.ceil((text.length || 1) / perLine) + 0.3, 0);
    const about = count([...this.about.children].map((paragraph) => paragraph.textContent));
    const report = this.reportLines.length ? Math.min(count(this.reportLines), MOST_LINES) + 1 : 0;
    return Math.ceil((about + report) * TEXT.line) + 20;
  }

  /** Follows the height that the visible widgets need. While that stays the same, so does a size that the user chose. */
  fit() {
    const [width, height] = this.node.size;
    const needed = this.node.computeSize()[1];
    if (needed !== this.needed || height < needed) this.node.setSize([width, needed]);
    this.needed = needed;
    this.node.setDirtyCanvas(true, true);
  }
}

function onCall(owner, name, action) {
  const original = owner[name];
  owner[name] = function (...values) {
    const result = original?.apply(this, values);
    action(...values);
    return result;
  };
}

const announced = new Set();

/** Puts new files into the loaders' lists, as pressing R would. A cached node reports the same versions again. */
function announce(versions) {
  if (versions.every((version) => announced.has(version))) return;
  for (const version of versions) announced.add(version);
  clearTimeout(announce.timer);
  announce.timer = setTimeout(() => (app.reloadNodeDefs ?? app.refreshComboInNodes).call(app), 300);
}

const tools = new WeakMap();

app.registerExtension({
  name: "modelutils",
  init() {
    document.head.append(element("style", [STYLE]));
  },
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("ModelUtils")) tools.set(node, new ToolNode(node, node.constructor.nodeData));
  },
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) tools.get(app.rootGraph.getNodeById(id))?.show(output);
  },
});
