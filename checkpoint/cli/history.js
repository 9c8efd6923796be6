// A save is known by its position in `saves`. A series has its `values` `at` such positions.
const { saves, layers } = DATA;
const LAST = saves.length - 1;
const WIDTH = 1000, HEIGHT = 100;  // Of a plot's own coordinates, which are stretched to fit.
const PLOTS_A_PAGE = 24, ROWS_A_PAGE = 100, MOST_DOTS = 80;

const nameOf = position => saves[position].cells[0];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const least = values => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = values => values.reduce((a, b) => Math.max(a, b), -Infinity);

function numberText(value, digits = 4) {
  if (typeof value === "string") return value;  // JSON has no NaN or infinity.
  const size = Math.abs(value), isPlain = size === 0 || (size >= 1e-3 && size < 1e5);
  if (isPlain) return String(Number.isInteger(value) ? value : +value.toPrecision(digits));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

// The stretches in which the run is not finite, each with the last finite save before it.
const stretches = [];
let lastFinite = null;
saves.forEach((save, position) => {
  const open = stretches.at(-1);
  if (save.finite !== false) {
    if (save.finite || (!save.unreadable && !open)) lastFinite = position;
  } else if (open && open.before === lastFinite) open.last = position;
  else stretches.push({ before: lastFinite, first: position, last: position });
});

const troubleAt = layer => Math.min(layer.jump?.at ?? saves.length, layer.turn ?? saves.length);
const jumpSize = layer => layer.jump?.at === troubleAt(layer) ? layer.jump.factor : Number.MAX_VALUE;
for (const layer of layers) {
  const positive = layer.values.filter(value => Number.isFinite(value) && value > 0);
  layer.change = positive.length ? Math.log(most(positive)) - Math.log(least(positive)) : 0;
}
const ORDERS = {
  trouble: (a, b) => troubleAt(a) - troubleAt(b) || jumpSize(b) - jumpSize(a) || b.change - a.change,
  change: (a, b) => b.change - a.change,
  name: () => 0,
};

let chosen = stretches[0]?.first ?? LAST;
let [from, to] = [0, LAST];  // What the plots show. An explosion would flatten all that came before it.
const isShown = position => from <= position && position <= to;

// Plots

function xOf(position) {
  const numbers = byId("even").checked ? null : DATA.numbers;
  if (from === to) return WIDTH / 2;
  return WIDTH * (numbers ? (numbers[position] - numbers[from]) / (numbers[to] - numbers[from]) : (position - from) / (to - from));
}

function yScale(values) {
  const finite = values.filter(Number.isFinite), positive = finite.filter(value => value > 0);
  const mode = byId("scale").value, isWide = most(positive) > 100 * least(positive);
  // Zero is drawn at the foot of a logarithmic plot, but a negative value has no place in one.
  const isLog = positive.length > 0 && least(finite) >= 0 && (mode === "log" || (mode === "auto" && isWide));
  // Halving keeps the difference of two huge values finite.
  const [there, back] = isLog ? [Math.log, Math.exp] : [value => value / 2, value => value * 2];
  const shown = isLog ? positive : finite, low = there(least(shown)), high = there(most(shown));
  const ticks = low < high ? [most(shown), back((low + high) / 2), least(shown)] : shown.slice(0, 1);
  let labels;
  for (let digits = 2; digits < 7 && new Set(labels).size < ticks.length; digits++)
    labels = ticks.map(tick => numberText(tick, ticks.length > 1 ? digits : 3));
  const share = value => low < high ? Math.max((there(value) - low) / (high - low), 0) : value === shown[0] ? .5 : 0;
  return { isLog, labels: low < high ? labels : ["", labels?.[0] ?? "", ""], y: value => HEIGHT * (1 - share(value)) };
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const path = (className, steps) => shape("path", { class: className, d: steps.join("") });
const upright = position => position !== null && isShown(position) ? `M${xOf(position)} 0V${HEIGHT}` : "";
const cropped = series => ({ ...series, at: series.at.filter(isShown), values: series.values.filter((_, i) => isShown(series.at[i])) });

function band({ first, last }) {
  const [start, end] = [Math.max(first, from), Math.min(last, to)];
  return start < end ? `${upright(start)}H${xOf(end)}V0z` : "";
}

// The line breaks where a value is not finite.
function lineOf({ at, values }, y) {
  return values.map((value, i) => Number.isFinite(value)
    ? `${Number.isFinite(values[i - 1]) ? "L" : "M"}${xOf(at[i]).toFixed(1)} ${y(value).toFixed(1)}` : "");
}

function marksOf({ at, values }, y) {
  const isAlone = i => !Number.isFinite(values[i - 1]) && !Number.isFinite(values[i + 1]);
  const dots = [], nonfinite = [];
  values.forEach((value, i) => {
    if (!Number.isFinite(value)) nonfinite.push(`M${xOf(at[i])} ${value === "-inf" ? HEIGHT : 0}h0`);
    else if (values.length <= MOST_DOTS || isAlone(i)) dots.push(`M${xOf(at[i])} ${y(value)}h0`);
  });
  return [path("dots", dots), path("nonfinite", nonfinite)];
}

function plot(whole, behind = []) {
  const [series, ...others] = [whole, ...behind].map(cropped);
  const { isLog, labels, y } = yScale([series, ...others].flatMap(each => each.values));
  const [first, last] = [0, -1].map(i => numberText(series.values.at(i) ?? ""));
  const svg = shape("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none",
    role: "img", "aria-label": series.at.length ? `${series.name} goes from ${first} to ${last}` : `${series.name} has no value here`,
  });
  svg.append(
    path("grid", [0, HEIGHT / 2, HEIGHT].map(level => `M0 ${level}H${WIDTH}`)),
    path("turned", stretches.map(band)),
    ...others.map(each => path("other", lineOf(each, y))),
    path("cursor", []),
    path("last", stretches.map(each => upright(each.before))),
    path("first", stretches.map(each => upright(each.first))),
    path("line", lineOf(series, y)),
    ...marksOf(series, y),
  );
  svg.onclick = event => {
    const box = svg.getBoundingClientRect(), x = WIDTH * (event.clientX - box.left) / box.width;
    choose(series.at.reduce((a, b) => Math.abs(xOf(b) - x) < Math.abs(xOf(a) - x) ? b : a, series.at[0] ?? chosen));
  };
  const remarks = [];
  if (others.length) remarks.push(element("small", "", `and ${counted(others.length, "other layer")} in grey`));
  if (series.jump) remarks.push(element("small", "problem", `×${numberText(series.jump.factor, 2)} at ${nameOf(series.jump.at)}`));
  if (series.turn != null) remarks.push(element("small", "problem", `not finite at ${nameOf(series.turn)}`));
  if (isLog) remarks.push(element("small", "", "log scale"));
  const [figure, caption] = [element("figure", ""), element("figcaption", "")];
  const [yAxis, xAxis] = [element("div", "y"), element("div", "x")];
  caption.append(element("span", "name", series.name), ...remarks, element("span", "value"));
  yAxis.append(...labels.map(label => element("span", "", label)));
  xAxis.append(...[...new Set([from, to])].map(position => element("span", "", nameOf(position))));
  figure.append(caption, yAxis, svg, xAxis);
  return Object.assign(figure, { series: whole });
}

// Lists that show a page at a time

function link(text, action) {
  return Object.assign(element("button", "link", text), { onclick: action });
}

function pagedList(holder, above, size, noun, draw) {
  let items = [], start = 0;
  const bar = element("div", "pager"), status = element("span", "");
  const turn = pages => items[start + pages * size] !== undefined && list.reveal(start + pages * size);
  const [back, on] = [link(`Previous ${noun}`, () => turn(-1)), link(`Next ${noun}`, () => turn(1))];
  bar.append(back, on, status);
  above.before(bar);
  const list = {
    show(all = items) {
      if (all !== items) [items, start] = [all, 0];
      holder.replaceChildren(...items.slice(start, start + size).map(item => draw(item)));
      bar.hidden = items.length <= size;
      // A button that is really disabled would lose the focus.
      [back.ariaDisabled, on.ariaDisabled] = [start === 0, start + size >= items.length];
      status.textContent = `${start + 1} to ${start + holder.children.length} of ${items.length}`;
      markChosen();
    },
    reveal(index) {
      if (index >= start && index < start + size) return;
      start = index - index % size;
      list.show();
    },
  };
  return list;
}

function row(position) {
  const save = saves[position], made = Object.assign(element("tr", ""), { position });
  made.append(...save.cells.map(text => element("td", "", text)));
  DATA.heading.forEach((text, i) => made.cells[i].dataset.heading = text);
  const [name, finite] = [made.cells[0], made.cells[DATA.heading.indexOf("finite")]];
  name.replaceChildren(saveLink(position));
  finite.classList.toggle("problem", save.finite === false);
  if (stretches.some(each => each.before === position)) name.append(element("p", "mark", "last finite"));
  if (stretches.some(each => each.first === position)) name.append(element("p", "mark problem", "first not finite"));
  if (save.unreadable) finite.append(element("p", "problem", `Could not be read: ${save.unreadable}`));
  return made;
}

const plotList = pagedList(byId("plots"), byId("plots"), PLOTS_A_PAGE, "plots", plot);
const layerList = pagedList(byId("layers"), byId("layers"), PLOTS_A_PAGE, "layers", plot);
const rowList = pagedList(byId("rows"), byId("rows").parentNode, ROWS_A_PAGE, "saves", row);

let found = [];  // The layers that pass the filter, in the chosen order.

function showLayers() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  found = layers.filter(layer => words.every(word => layer.name.toLowerCase().includes(word)));
  found.sort(ORDERS[byId("order").value]);
  byId("count").textContent = (found.length < layers.length ? `${found.length} of ` : "") + counted(layers.length, "layer");
  replot(from, to);
}

function replot(first, last) {
  [from, to] = [first, last];
  byId("overview").replaceChildren(...found.length > 1 ? [plot(found[0], found.slice(1))] : []);
  plotList.show(DATA.plots);
  layerList.show(found);
}

// The chosen save

const saveLink = position => link(nameOf(position), () => choose(position));

function markChosen() {
  for (const figure of document.querySelectorAll("figure")) {
    const { at, values } = figure.series, value = values[at.indexOf(chosen)];
    figure.querySelector(".value").textContent = value === undefined ? "–" : numberText(value, 6);
    figure.querySelector(".cursor").setAttribute("d", upright(chosen));
  }
  for (const each of byId("rows").rows) each.ariaCurrent = each.position === chosen;
}

function choose(position) {
  chosen = byId("save").value = position;
  const text = nameOf(chosen) + (saves[chosen].finite === false ? ", not finite" : "");
  byId("chosen").textContent = byId("save").ariaValueText = text;
  rowList.reveal(chosen);
  markChosen();
}

// What the page says in words

function say(...parts) {
  byId("findings").appendChild(element("p", "")).append(...parts);
}

function layerLink(layer) {
  return link(layer.name, () => {
    byId("filter").value = layer.name;
    showLayers();
    byId("filter").focus();
  });
}

function sayFiniteness() {
  const [first, latest] = [stretches[0], stretches.at(-1)];
  if (!first) {
    const checked = saves.filter(save => save.finite).length;
    if (checked === saves.length) return say("No tensor has turned NaN or infinite.");
    return say(checked ? `No tensor has turned NaN or infinite in the ${checked} of ${saves.length} saves that were checked.` : "No save was checked for NaN and infinity.");
  }
  byId("findings").className = "bad";
  say(element("strong", "problem", "First save that is not finite: "), saveLink(first.first), ", in ", element("code", "", saves[first.first].turned));
  if (first.before === null) say("No finite save is left from before it.");
  else say("Last finite save before it: ", saveLink(first.before), ".");
  if (lastFinite > latest.last) say("The run is finite again after ", saveLink(latest.last), ".");
  else if (latest !== first) say("The run recovered, and turned again after ", saveLink(latest.before), ", its last finite save.");
}

function sayLayers() {
  const ranked = [...layers].sort(ORDERS.trouble);
  const jumped = ranked.find(layer => layer.jump && layer.jump.at === troubleAt(layer));
  if (jumped) {
    const { at, factor, since } = jumped.jump;
    const alike = layers.filter(layer => layer.jump?.at === at).length - 1;
    say("First layer to jump: ", layerLink(jumped), `, whose norm grew ×${numberText(factor, 2)} from `, saveLink(since), " to ", saveLink(at),
      alike ? `. It grew the most of ${alike + 1} that jumped there.` : ".");
  }
  const turn = least(layers.map(layer => layer.turn ?? Infinity)), turned = ranked.filter(layer => layer.turn === turn);
  if (turned.length === 1) say("First layer that is not finite: ", layerLink(turned[0]), ", at ", saveLink(turn), ".");
  else if (turned.length) say(`${turned.length} of ${layers.length} layers are first not finite at `, saveLink(turn), ", among them ", layerLink(turned[0]), ".");
}

function sayWhatWasRead() {
  const failed = [...saves.keys()].filter(position => saves[position].unreadable), tried = DATA.read.length + failed.length;
  if (failed.length) say(element("span", "problem", `${counted(failed.length, "save")} could not be read`), failed.length > 1 ? ", first " : ": ", saveLink(failed[0]), ". The table says why.");
  const sentences = [
    !tried ? "No save was read, because of --norms 0."
      : tried === saves.length ? `From ${counted(DATA.read.length, "save")}.`
      : `From ${DATA.read.length} of ${counted(saves.length, "save")}: an even spread, and those around a turn to NaN or infinity. Give --norms N for more.`,
    layers.length ? "Optimizer state is left out." : DATA.read.length ? "No float weights were found." : "",
    DATA.masks && `These hold infinity in every save that was read, and are left out: ${DATA.masks}.`,
  ];
  byId("sample").textContent = sentences.filter(Boolean).join(" ");
}

sayFiniteness();
sayLayers();
sayWhatWasRead();
byId("total").textContent = DATA.total;
byId("heading").append(...DATA.heading.map(text => element("th", "", text)));
byId("recorded").hidden = !DATA.plots.length;
byId("norms").hidden = !layers.length;
byId("spacing").hidden = !DATA.numbers;
byId("legend").hidden = !stretches.length;
byId("save").max = LAST;
byId("save").oninput = event => choose(event.target.valueAsNumber);
byId("filter").oninput = byId("order").onchange = showLayers;
byId("scale").onchange = byId("even").onchange = () => replot(from, to);
byId("from").onclick = () => replot(chosen, chosen < to ? to : LAST);
byId("to").onclick = () => replot(from < chosen ? from : 0, chosen);
byId("whole").onclick = () => replot(0, LAST);
showLayers();
rowList.show([...saves.keys()]);
choose(chosen);
