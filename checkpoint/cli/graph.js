// Elements are made only for what is open, a page at a time.
const PAGE = 200, OUTSIDE = "(outside the graph)";
const nodes = DATA.map(
  ([parent, name, plain, kind, hasValues, parameters, bytes, slots, links, keys, problems], id) =>
    ({ id, parent, name, plain, kind, hasValues, parameters, bytes, slots, links, keys, problems }));
const root = nodes[0];
for (const node of nodes) {
  Object.assign(node, { parent: nodes[node.parent], children: [], unreadable: node.problems.length });
  node.parent?.children.push(node);
  // A tensor outside the graph has its key as its name, and no other path.
  node.pathTo = name => !node.parent || node.name === OUTSIDE ? name : `${node.path}/${name}`;
  node.path = node.parent?.pathTo(node.name) ?? "";
}
// A link is a further name of its target, which has its row elsewhere.
for (const node of [...nodes].reverse()) {
  node.links = node.links.map(([name, to]) => {
    const { parameters, bytes } = nodes[to], hasValues = node.hasValues && nodes[to].hasValues;
    return { name, path: node.pathTo(name), target: nodes[to], hasValues, parameters, bytes, keys: [] };
  });
  if (node.parent) node.parent.unreadable += node.unreadable;
}
const entries = [...nodes, ...nodes.flatMap(node => node.links)];

// What the reader has done. It is kept in the browser's history, together with the controls.
let open = new Map();  // By an open node's id, the position of the first entry that it shows.
let firstResult = 0, chosen = null;

const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  name: (a, b) => byName(a.path, b.path),
  parameters: (a, b) => b.parameters - a.parameters,
  size: (a, b) => b.bytes - a.bytes,
};
const sorted = list => list.sort(ORDERS[byId("order").value]);
const visible = entry => entry.hasValues || byId("all").checked;
const count = number => number.toLocaleString("en");
const entriesOf = node => [...sorted(node.children.filter(visible)), ...sorted(node.links.filter(visible))];

function button(className, text, onclick) {
  return Object.assign(element("button", className, text), { onclick });
}

function noteOf(node) {
  const note = element("span", "note");
  const value = node.plain.length > 90 ? `${node.plain.slice(0, 80)}…` : node.plain;
  const parts = [
    [node.children.length && !node.kind ? "plain summary" : "plain", value],
    ["", node.kind + (node.slots.length ? ` + slots ${node.slots.join(", ")}` : "")],
    ["problem", node.unreadable && (node.children.length ? `${count(node.unreadable)} unreadable` : "unreadable")],
  ];
  note.append(...parts.filter(([, text]) => text).map(part => element("span", ...part)));
  return note;
}

function rowOf(entry, label, onclick) {
  const row = element("div", "row"), { target } = entry;
  const name = target
    ? button("name link", `${label} → ${target.path || "(root)"}`, () => jump(entry))
    : button("name", label, onclick);
  row.append(name, noteOf(target ?? entry));
  if (!target && entry.bytes !== null) {
    const bar = element("span", "bar");
    bar.style.setProperty("--share", `${100 * entry.bytes / (root.bytes || 1)}%`);
    row.append(element("span", "number", count(entry.parameters)),
      element("span", "number", sizeText(entry.bytes)), bar);
  }
  name.entry = entry;
  return row;
}

// `turn` shows the page that begins at a position, and returns the element that holds it.
function pageOf(list, start, draw, turn) {
  const pager = (text, from) => button("name link pager", text, () => {
    turn(from).querySelector(".row button").focus();
    keepInView();
    remember();
  });
  const left = list.length - start - PAGE;
  return [
    ...start ? [pager(`${count(start)} earlier…`, start - PAGE)] : [],
    ...list.slice(start, start + PAGE).map(draw),
    ...left > 0 ? [pager(`${count(left)} more…`, start + PAGE)] : [],
  ];
}

function draw(entry) {
  if (entry.target) return rowOf(entry, entry.name);
  const box = element("div", "node");
  entry.row = rowOf(entry, entry.parent ? entry.name : "(root)", () => {
    open.delete(entry.id) || open.set(entry.id, 0);
    drawChildren(entry);
    choose(entry);
    keepInView();
    remember();
  });
  entry.row.classList.toggle("found", entry === chosen);
  box.append(entry.row);
  drawChildren(entry);
  return box;
}

function drawChildren(node) {
  node.row.nextSibling?.remove();
  if (!node.children.some(visible) && !node.links.some(visible)) return;
  node.row.firstChild.ariaExpanded = String(open.has(node.id));
  if (!open.has(node.id)) return;
  const inside = entriesOf(node), list = element("div", "children");
  const start = open.get(node.id) < inside.length ? open.get(node.id) : 0;
  list.append(...pageOf(inside, start, draw, from => (open.set(node.id, from), drawChildren(node))));
  node.row.after(list);
  return list;
}

function copyLine(label, text) {
  const line = element("div", label), code = element("code", "", text);
  const copy = button("", "Copy", async () => {
    // A page that is served without https has no clipboard object.
    getSelection().selectAllChildren(code);
    const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    copy.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
  });
  copy.ariaLabel = `Copy ${label}`;
  line.append(element("span", "", label), code, copy);
  return line;
}

function choose(node) {
  chosen = node?.parent ? node : null;
  document.querySelector(".found")?.classList.remove("found");
  chosen?.row?.classList.add("found");
  byId("chosen").hidden = !chosen;
  if (!chosen) return;
  byId("chosen").replaceChildren(
    ...node.problems.slice(0, 3).map(cause => element("p", "problem", cause)),
    copyLine("path", node.path),
    ...node.plain && !node.children.length ? [copyLine("value", node.plain)] : [],
    ...node.keys.slice(0, 20).map(key => copyLine("key", key)));
}

// The panel lies over the rows, so the window counts as that much shorter.
function keepInView() {
  document.documentElement.style.scrollPaddingBottom = `${byId("chosen").offsetHeight + 8}px`;
  if (document.activeElement.closest("main")) document.activeElement.scrollIntoView({ block: "nearest" });
}

// Show a node in the tree. Back returns to the result or the link that led there.
function jump(entry) {
  const target = entry.target ?? entry;
  remember(entry);
  keep("pushState", history.state);  // The browser notes here how far the page was scrolled.
  for (let node = target; node.parent; node = node.parent) {
    const position = entriesOf(node.parent).indexOf(node);
    open.set(node.parent.id, position - position % PAGE);
  }
  byId("search").value = "";
  redraw();
  choose(target);
  target.row.firstChild.focus({ preventScroll: true });
  target.row.scrollIntoView({ block: "center" });
  keepInView();
  remember();
}

// Dots count as slashes, and a shape may be written as [10, 64], (10, 64) or 10x64.
const simplest = text => text.toLowerCase().replaceAll(".", "/");
function shapeIn(text) {
  const sizes = text.match(/^[[(]\s*([\d\s,]*)[\])]$|^(\d+(?:\s*[x×,]\s*\d+)+)$/);
  return sizes && `[${((sizes[1] ?? sizes[2]).match(/\d+/g) ?? []).join(", ")}]`;
}

// A path that leads through a link is no row's path.
function follow(path) {
  let at = root;
  for (const step of path.split("/")) {
    const next = [...at.children, ...at.links].find(entry => simplest(entry.name) === step);
    if (!next) return null;
    at = next.target ?? next;
  }
  return at;
}

function searchTextOf(entry) {
  if (entry.target) return entry.path;
  const { path, kind, children, plain, problems, slots, keys } = entry;
  return [path, kind, children.length ? "" : plain, problems.length ? "unreadable" : "", ...slots, ...keys].join("\n");
}

function matching(text) {
  const wanted = simplest(text), shape = shapeIn(text);
  const found = sorted(entries.filter(entry => {
    entry.text ??= simplest(searchTextOf(entry));
    return visible(entry) && (entry.text.includes(wanted) || (shape && entry.kind?.includes(shape)));
  }));
  const exact = found.filter(entry => [entry.path, ...entry.keys].some(each => simplest(each) === wanted));
  return [...new Set([...exact.length ? exact : [follow(wanted)], ...found])].filter(each => each && visible(each));
}

function search(start = 0) {
  const text = byId("search").value.trim().toLowerCase();
  const found = text ? matching(text) : [];
  firstResult = start < found.length ? start : 0;
  const result = entry => rowOf(entry, entry.path || "(root)", () => jump(entry));
  byId("results").replaceChildren(...pageOf(found, firstResult, result, search));
  byId("tree").hidden = Boolean(text);
  const range = `, showing ${count(firstResult + 1)}–${count(Math.min(firstResult + PAGE, found.length))}`;
  byId("status").textContent = text
    ? `${count(found.length)} found${found.length > PAGE ? range : ""}`
    : `${count(nodes.length)} nodes`;
  return byId("results");
}

function redraw(start = 0) {
  byId("tree").replaceChildren(draw(root));
  search(start);
}

function keep(method, state) {
  try {
    history[method](state, "");
  } catch {
    // A sandboxed frame has no history, and some browsers limit how often it may change.
  }
}

function remember(focused = document.activeElement.entry) {
  keep("replaceState", {
    size: entries.length, open, firstResult, chosen: chosen?.id, focused: entries.indexOf(focused),
    text: byId("search").value, order: byId("order").value, all: byId("all").checked,
  });
}

const shownButtons = () => [...byId(byId("tree").hidden ? "results" : "tree").querySelectorAll("button")];

function recall(state) {
  ({ text: byId("search").value, order: byId("order").value, all: byId("all").checked, open } = state);
  redraw(state.firstResult);
  choose(nodes[state.chosen]);
  if (state.focused >= 0)
    shownButtons().find(each => each.entry === entries[state.focused])?.focus({ preventScroll: true });
}

function openAScreenful() {
  for (let queue = [root], shown = 0; queue.length && shown < 20;) {
    const node = queue.shift(), inside = entriesOf(node).slice(0, PAGE);
    open.set(node.id, 0);
    shown += inside.length;
    queue.push(...inside.filter(entry => !entry.target && entry.bytes !== null && entry.name !== OUTSIDE));
  }
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target === byId("order")) return;
  const isTyping = target === byId("search"), step = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (step && target.closest("main")) {
    const buttons = [byId("search"), ...shownButtons()];
    buttons[buttons.indexOf(target) + step]?.focus();
  } else if (isTyping) {
    if (key !== "ArrowDown" && key !== "Enter") return;
    shownButtons()[0]?.focus();
  } else if (key === "/") {
    byId("search").focus();
    byId("search").select();
  } else if (key === "c" && chosen) {
    byId("chosen").querySelector("button").focus();
  } else if (key === "Escape" && chosen) {
    if (target.closest("#chosen")) (shownButtons().find(each => each.entry === chosen) ?? byId("search")).focus();
    choose(null);
    remember();
  } else return;
  event.preventDefault();
  keepInView();
}

if (root.unreadable) {
  byId("damage").hidden = false;
  byId("count").textContent = `${count(root.unreadable)} ${root.unreadable > 1 ? "tensors" : "tensor"} cannot be read.`;
  byId("cause").textContent = `${nodes.find(node => node.problems.length).problems[0]}.`;
  byId("list").onclick = () => { byId("search").value = "unreadable"; search(); remember(); };
}
byId("search").oninput = () => { search(); remember(); };
byId("all").onchange = byId("order").onchange = () => { redraw(); remember(); };
addEventListener("keydown", onKey);
// A click must not scroll the row away between the press and the release.
addEventListener("focusin", event => event.target.matches(":focus-visible") && keepInView());
addEventListener("popstate", event => event.state && recall(event.state));
// The file may have been written anew, for another model, before a reload.
if (history.state?.size === entries.length) recall(history.state);
else {
  openAScreenful();
  redraw();
  remember();
}
