"use strict";
// The time axis and the shapes that both charts are made of. Text only ever enters the page as a text node.

/** Maps cycles to positions. Each `[start, end, length]` of `shortened` is drawn at that length. */
class Axis {
  constructor(cycles, shortened) {
    this.pieces = [];
    let cycle = 0, position = 0;
    const add = (end, length, cut) => {
      if (end > cycle) this.pieces.push({start: cycle, end, from: position, to: position + length, cut});
      cycle = end;
      position += length;
    };
    for (const [start, end, length] of shortened) {
      add(start, start - cycle, false);
      add(end, length, true);
    }
    add(Math.max(cycles, 1), Math.max(cycles, 1) - cycle, false);
    this.length = position;
  }

  position(cycle) {
    const piece = this.pieces[Math.min(firstAfter(this.pieces, cycle), this.pieces.length - 1)];
    return piece.from + (cycle - piece.start) / (piece.end - piece.start) * (piece.to - piece.from);
  }

  cycle(position) {
    const piece = this.pieces.find(p => position < p.to) ?? this.pieces.at(-1);
    return piece.start + (position - piece.from) / (piece.to - piece.from) * (piece.end - piece.start);
  }
}

/** The index of the first of some ordered items that ends after a cycle. */
function firstAfter(items, cycle) {
  let low = 0, high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].end > cycle) high = middle; else low = middle + 1;
  }
  return low;
}

/** Undoes `_packed` in page.py. */
function unpack(flat, fields) {
  const items = [];
  for (let i = 0, end = 0; i < flat.length; i += 2 + fields.length) {
    const item = {start: end + flat[i], end: end += flat[i] + flat[i + 1]};
    fields.forEach((field, k) => item[field] = flat[i + 2 + k]);
    items.push(item);
  }
  return items;
}

function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (text) made.textContent = text;
  return parent.appendChild(made);
}

/** Rectangles gathered into one path per class, so that thousands of them stay quick. */
class Boxes {
  paths = new Map();

  add(className, left, right, top, height) {
    const box = `M${left.toFixed(2)} ${top.toFixed(2)}H${right.toFixed(2)}v${height.toFixed(2)}H${left.toFixed(2)}z`;
    this.paths.set(className, (this.paths.get(className) ?? "") + box);
  }

  draw(parent) {
    const overlaysLast = [...this.paths].sort(([a], [b]) => (a === "stripes") - (b === "stripes"));
    for (const [className, d] of overlaysLast) shape(parent, "path", {class: className, d});
  }
}

/** The 1, 2 or 5 times a power of ten that is next above a number. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find(factor => factor * power >= least) ?? 10);
}

const grouped = (number, digits = 0) => number.toLocaleString("en", {maximumFractionDigits: digits});

/** A time that shows differences of `resolution` seconds. */
function formatTime(seconds, resolution = seconds / 100) {
  if (!seconds) return "0";
  const [unit, size] = [["s", 1], ["ms", 1e-3], ["µs", 1e-6]].find(([, size]) => seconds >= size * 0.9999) ?? ["ns", 1e-9];
  const digits = Math.ceil(-Math.log10(resolution / size) - 1e-6);
  return `${grouped(seconds / size, Math.min(Math.max(digits, 0), 12))} ${unit}`;
}

function formatBytes(bytes) {
  const found = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]].find(([, size]) => bytes >= size);
  return found ? `${(bytes / found[1]).toFixed(1)} ${found[0]}` : `${bytes} B`;
}
