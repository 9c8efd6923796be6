"use strict";
// What every page's script can use. Text from a file enters a page only through `textContent`.
const byId = id => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
