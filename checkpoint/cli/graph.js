// Elements are made only for what is open, a page at a time, and names enter only as text.
const PAGE = 200;
const nodes = DATA.map(
  ([parent, name, value, tensors, parameters, bytes, slots, links, keys]) =>
    ({ parent, name, value, tensors, parameters, bytes, slots, links, keys, children: [] }));
for (const node of nodes) {
  node.parent = nodes[node.parent];
  node.parent?.children.push(node);
  // A tensor outside the graph has its key as its name, and no other path.
  const isBare = !node.parent?.parent || node.parent.name === "(outside the graph)";
  node.path = isBare ? node.name : `${node.parent.path}/${node.name}`;
}
const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = { name: (a, b) => byName(a.path, b.path), size: (a, b) => b.bytes - a.bytes };
const sorted = list => list.sort(ORDERS[byId("order").value]);
const visible = node => node.tensors > 0 || byId("all").checked;

function rowOf(node, label, onClick) {
  const row = element("div", "row"), name = element("button", "name", label), bar = element("span", "bar");
  name.onclick = () => { choose(node); onClick(); };
  bar.style.setProperty("--share", `${100 * node.bytes / (nodes[0].bytes || 1)}%`);
  const slots = node.slots.length ? ` + slots ${node.slots.join(", ")}` : "";
  row.append(name, element("span", "note", node.value + slots),
    element("span", "number", node.parameters.toLocaleString("en")),
    element("span", "number", sizeText(node.bytes)), bar);
  return row;
}

function copyLine(label, text) {
  const line = element("div", label), code = element("code", "", text), button = element("button", "", "Copy");
  button.ariaLabel = `Copy ${label}`;
  button.onclick = async () => {
    // A page that is served without https has no clipboard object.
    getSelection().selectAllChildren(code);
    const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    button.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
  };
  line.append(element("span", "", label), code, button);
  return line;
}

function choose(node) {
  document.querySelector(".found")?.classList.remove("found");
  node.row?.classList.add("found");
  const keys = node.keys.slice(0, 20).map(key => copyLine("key", key));
  byId("chosen").replaceChildren(copyLine("path", node.path), ...keys);
  byId("chosen").hidden = !node.parent;
}

function linkRow(name, target) {
  const row = element("div", "row"), button = element("button", "name link", `${name} → ${target.path || "(root)"}`);
  button.onclick = () => reveal(target);
  row.append(button);
  return row;
}

function entriesOf(node) {
  return [...sorted(node.children.filter(visible)), ...node.links.filter(([, to]) => visible(nodes[to]))];
}

function draw(node) {
  const box = element("div", "node");
  node.row = rowOf(node, node.parent ? node.name : "(root)", () => setOpen(node, !node.isOpen, node.start));
  node.list = null;
  box.append(node.row);
  if (entriesOf(node).length) setOpen(node, Boolean(node.isOpen), node.start);
  return box;
}

function setOpen(node, open, start = 0) {
  const entries = entriesOf(node);
  if (!entries.length) return;
  Object.assign(node, { isOpen: open, start: start = start < entries.length ? start : 0 });
  node.list?.remove();
  node.list = open ? element("div", "children") : null;
  node.row.firstChild.ariaExpanded = String(open);
  if (!open) return;
  const pager = (text, from) => {
    const button = element("button", "name link pager", text);
    button.onclick = () => { setOpen(node, true, from); node.list.querySelector(".row button").focus(); };
    return button;
  };
  if (start) node.list.append(pager(`${start.toLocaleString("en")} earlier…`, start - PAGE));
  for (const entry of entries.slice(start, start + PAGE))
    node.list.append(Array.isArray(entry) ? linkRow(entry[0], nodes[entry[1]]) : draw(entry));
  const left = entries.length - start - PAGE;
  if (left > 0) node.list.append(pager(`${left.toLocaleString("en")} more…`, start + PAGE));
  node.row.after(node.list);
}

function reveal(target) {
  byId("search").value = "";
  search();
  const chain = [];
  for (let node = target; node.parent; node = node.parent) chain.push(node);
  for (const node of chain.reverse()) {
    const position = entriesOf(node.parent).indexOf(node);
    const first = position - position % PAGE;
    if (!node.parent.isOpen || node.parent.start !== first) setOpen(node.parent, true, first);
  }
  choose(target);
  target.row.firstChild.focus({ preventScroll: true });
  target.row.scrollIntoView({ block: "center" });
}

// Dots count as slashes, and a shape may be written as [10, 64], (10, 64) or 10x64.
const simplest = text => text.toLowerCase().replaceAll(".", "/");
function shapeIn(text) {
  const sizes = text.match(/^[[(]\s*([\d\s,]*)[\])]$|^(\d+(?:\s*[x×,]\s*\d+)+)$/);
  return sizes && `[${((sizes[1] ?? sizes[2]).match(/\d+/g) ?? []).join(", ")}]`;
}

function matching(text) {
  const wanted = simplest(text), shape = shapeIn(text);
  const found = nodes.filter(node => {
    node.text ??= simplest([node.path, node.value, ...node.slots, ...node.keys].join("\n"));
    return visible(node) && (node.text.includes(wanted) || (shape && node.value.includes(shape)));
  });
  const isExact = node => [node.path, ...node.keys].some(each => simplest(each) === wanted);
  return sorted(found).sort((a, b) => isExact(b) - isExact(a));
}

function search() {
  const text = byId("search").value.trim().toLowerCase();
  const found = text ? matching(text) : [];
  byId("results").replaceChildren(...found.slice(0, PAGE).map(n => rowOf(n, n.path, () => reveal(n))));
  byId("tree").hidden = Boolean(text);
  byId("status").textContent = text
    ? `${found.length.toLocaleString("en")} found` + (found.length > PAGE ? `, showing ${PAGE}` : "")
    : `${nodes.length.toLocaleString("en")} nodes`;
}

function redraw() {
  byId("tree").replaceChildren(draw(nodes[0]));
  search();
}

for (let queue = [nodes[0]], shown = 0; queue.length && shown < 20;) {  // Open about a screenful.
  const node = queue.shift(), children = sorted(node.children.filter(visible)).slice(0, PAGE);
  node.isOpen = true;
  shown += children.length;
  queue.push(...children);
}
byId("search").oninput = search;
byId("all").onchange = byId("order").onchange = redraw;
redraw();
