// Draws the timeline and the memory chart on one time axis, and answers the pointer and the keys.

const $ = id => document.getElementById(id);
const data = JSON.parse($("charts").textContent);
const GUTTER = 72, AXIS_HEIGHT = 22, STAGE_HEIGHT = 28, OP_HEIGHT = 13, MEMORY_HEIGHT = 46, GAP = 10;
const COLOURS = 10, CHARACTER_WIDTH = 6.4, TICK_SPACING = 110, FEWEST_CYCLES = 20, NONE = -1;

const ops = data.ops.map(([name, kind, source, folded]) => ({name, kind, folded, source: data.sources[source]}));
const lanes = data.lanes.map(lane => ({
  ...lane, blocks: unpack(lane.blocks, ["stage", "call", "iterations"]), spans: unpack(lane.spans, ["op"]),
}));
const ipus = data.ipus.map(ipu => ({...ipu, levels: unpack(ipu.levels, ["bytes"])}));

const chosen = name => Number(document.querySelector(`input[name=${name}]:checked`)?.value ?? 0);
const rows = {timeline: [], memory: []};  // each is {top, bottom, describe(cycle)}
let axis, from, to, width;

const xOf = cycle => GUTTER + (axis.position(cycle) - from) / (to - from) * (width - GUTTER);
const positionAt = x => from + (x - GUTTER) / (width - GUTTER) * (to - from);
const length = cycles => `${formatTime(cycles / data.clockHz)}, ${grouped(cycles)} cycles`;

/** Each item in view, with its left and right edge. */
function* visible(items) {
  const last = axis.cycle(to);
  for (let i = firstAfter(items, axis.cycle(from)); i < items.length && items[i].start < last; i++) {
    yield [items[i], Math.max(xOf(items[i].start), GUTTER), Math.min(xOf(items[i].end), width)];
  }
}

function drawAxis(svg, height) {
  svg.setAttribute("height", height);
  const step = roundStep((to - from) / (width - GUTTER) * TICK_SPACING / data.clockHz);
  let free = 0;
  for (const [piece, left, right] of visible(axis.pieces)) {
    if (piece.cut) {
      shape(svg, "rect", {class: "cut", x: left, width: right - left, y: AXIS_HEIGHT - 7, height: 4});
      continue;
    }
    const first = Math.ceil(Math.max(piece.start, axis.cycle(from)) / data.clockHz / step);
    for (let n = 0; n <= width / TICK_SPACING; n++) {
      const seconds = (first + n) * step, x = xOf(seconds * data.clockHz);
      const label = formatTime(seconds, step), end = x + 4 + label.length * CHARACTER_WIDTH;
      if (x > right || seconds * data.clockHz > piece.end) break;
      if (x < free || end > width) continue;
      shape(svg, "line", {class: "tick", x1: x, x2: x, y1: 2, y2: height - GAP});
      shape(svg, "text", {x: x + 4, y: 11}, label);
      free = end + 8;
    }
  }
}

/** A row of boxes. `look(item)` gives a class, whether it is striped, and labels from longest to shortest. */
function drawRow(svg, items, top, height, look) {
  const boxes = new Boxes(), labels = [];
  let run = null;  // neighbours that are too narrow to tell apart
  const flush = () => run && boxes.add(run.colour, run.left, run.right, top, height);
  for (const [item, left, right] of visible(items)) {
    const {colour, striped, names} = look(item), room = right - left;
    if (room < 3 && run?.colour === colour && left - run.right < 0.01) {
      run.right = right;
      continue;
    }
    flush();
    run = {colour, left, right: room < 3 ? right : right - 0.75};
    if (striped) boxes.add("stripes", left, right, top, height);
    const name = names.find(name => name.length * CHARACTER_WIDTH + 1.5 < room);
    if (name) labels.push([name, (left + right) / 2]);
  }
  flush();
  boxes.draw(svg);
  const style = height < STAGE_HEIGHT ? "inside small" : "inside";
  for (const [name, x] of labels) shape(svg, "text", {class: style, x, y: top + height / 2 + 3.5}, name);
}

function blockLook({stage, call, iterations}, byCall) {
  if (stage === NONE) return {colour: "transfer", names: []};
  const name = data.stages[stage], colour = `s${stage % COLOURS}`;
  if (iterations) {
    const times = `× ${grouped(iterations)}`;
    return {colour: byCall ? "compute" : colour, striped: true, names: [`${name} ${times}`, times]};
  }
  if (call === NONE) return {colour: byCall ? "compute" : colour, names: [name]};
  return {colour: byCall ? `s${call % COLOURS}` : colour, names: [`${name} #${call}`, `${call}`]};
}

function spanLook(span) {
  const op = ops[span.op];
  return {colour: op.kind, striped: op.folded, names: [op.name]};
}

function describeLane(lane, cycle) {
  const index = firstAfter(lane.spans, cycle), span = lane.spans[index];
  if (!span || span.start > cycle) {
    const wait = (span?.start ?? data.cycles) - (lane.spans[index - 1]?.end ?? 0);
    return [["b", "Idle"], ["span", length(wait)], ["code", span ? `until ${ops[span.op].name} at ${ops[span.op].source[0]}` : ""]];
  }
  const op = ops[span.op], block = lane.blocks[firstAfter(lane.blocks, cycle)], lines = [];
  if (block && block.stage !== NONE && !block.iterations) {
    const call = block.call === NONE ? "" : `, call ${block.call}`;
    lines.push(["b", data.stages[block.stage] + call], ["span", length(block.end - block.start)]);
  }
  const activity = op.folded ? "Folded, with its waits" : data.activities[op.kind];
  return [...lines, ["b", op.name], ["span", `${activity}: ${length(span.end - span.start)}`], ["code", op.source.join("  ")]];
}

function drawTimeline() {
  const svg = $("timeline"), byCall = chosen("colour") === 1;
  svg.replaceChildren();
  for (const [id, size] of [["hatch", 5], ["stripes", 7]]) {
    const attributes = {id, width: size, height: size, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)"};
    const pattern = shape(svg, "pattern", attributes);
    if (id === "hatch") shape(pattern, "rect", {width: size, height: size});
    shape(pattern, "line", {y2: size});
  }
  const back = shape(svg, "g", {});
  let top = AXIS_HEIGHT;
  rows.timeline = lanes.map(lane => {
    const group = shape(svg, "g", {class: "lane"}), across = {x: GUTTER, width: width - GUTTER};
    if (lane.io) {
      top -= GAP - 3;
      shape(group, "text", {y: top + 10}, "IO tiles");
      shape(group, "rect", {class: "ground", ...across, y: top, height: OP_HEIGHT});
    } else {
      shape(group, "text", {class: "title", y: top + 16}, ipus[lane.ipu].name);
      shape(group, "text", {y: top + 31}, `${ipus[lane.ipu].busy} busy`);
      shape(group, "rect", {class: "bubble", ...across, y: top, height: STAGE_HEIGHT + 1 + OP_HEIGHT});
      const busy = new Boxes();  // so that the seams between boxes do not look like bubbles
      for (const [, left, right] of visible(lane.blocks)) {
        if (right - left >= 3) busy.add("ground", left, right, top, STAGE_HEIGHT + 1 + OP_HEIGHT);
      }
      busy.draw(group);
      drawRow(group, lane.blocks, top, STAGE_HEIGHT, block => blockLook(block, byCall));
    }
    const opsTop = lane.io ? top : top + STAGE_HEIGHT + 1;
    drawRow(group, lane.spans, opsTop, OP_HEIGHT, spanLook);
    const row = {top, bottom: opsTop + OP_HEIGHT, describe: cycle => describeLane(lane, cycle)};
    top = row.bottom + GAP;
    return row;
  });
  drawAxis(back, top);
  svg.setAttribute("height", top);
}

function drawMemory() {
  const svg = $("memory"), peak = Math.max(1, ...ipus.map(ipu => ipu.peak));
  const ceiling = chosen("scale") === 1 ? 1.4 * peak : Math.max(peak, ipus[0].capacity);
  const height = ipus.length <= 2 ? 1.5 * MEMORY_HEIGHT : MEMORY_HEIGHT;
  svg.replaceChildren();
  drawAxis(svg, AXIS_HEIGHT + ipus.length * (height + GAP));
  rows.memory = ipus.map((ipu, index) => {
    const top = AXIS_HEIGHT + index * (height + GAP), bottom = top + height, boxes = new Boxes();
    const group = shape(svg, "g", {class: "lane"}), y = bytes => bottom - bytes / ceiling * height;
    shape(group, "text", {class: "title", y: top + 16}, ipu.name);
    shape(group, "text", {y: top + 31}, formatBytes(ipu.peak));
    shape(group, "rect", {class: "ground", x: GUTTER, width: width - GUTTER, y: top, height});
    const band = (name, left, right, low, high) => high > low && boxes.add(name, left, right, y(high), y(low) - y(high));
    band("always", GUTTER, width, 0, Math.min(ipu.alwaysLive, ipu.capacity));
    const most = ipu.levels.reduce((a, b) => b.bytes > a.bytes ? b : a);
    let marker = null;
    for (const [level, left, right] of visible(ipu.levels)) {
      const edges = [Math.floor(left), Math.ceil(right)];  // whole pixels, so that a brief peak shows
      band("passing", ...edges, ipu.alwaysLive, Math.min(level.bytes, ipu.capacity));
      band("over", ...edges, ipu.capacity, level.bytes);
      if (level === most) marker = {cx: Math.min((left + right) / 2, width - 4), cy: y(level.bytes), r: 3};
    }
    boxes.draw(group);
    if (ipu.capacity <= ceiling) {
      shape(group, "line", {class: "limit", x1: GUTTER, x2: width, y1: y(ipu.capacity), y2: y(ipu.capacity)});
    } else {
      shape(group, "text", {class: "end", x: width - 6, y: top + 12}, `↑ the fullest tile is at ${ipu.used}`);
    }
    if (marker) shape(group, "circle", marker);
    const describe = cycle => {
      const {bytes} = ipu.levels[firstAfter(ipu.levels, cycle)] ?? ipu.levels.at(-1);
      return [
        ["b", `${formatBytes(bytes)} of ${formatBytes(ipu.capacity)}`],
        ["span", `${formatBytes(ipu.alwaysLive)} is always live, and the peak is ${formatBytes(ipu.peak)}`],
      ];
    };
    return {top, bottom, describe};
  });
}

function drawStageKeys() {
  const byCall = chosen("colour") === 1, keys = $("stage-keys");
  const calls = lanes.reduce((most, lane) => lane.blocks.reduce((m, block) => Math.max(m, block.call + 1), most), 0);
  const callName = (_, call) => `Call ${call}${call + COLOURS < calls ? `, ${call + COLOURS}, …` : ""}`;
  const names = byCall ? Array.from({length: Math.min(calls, COLOURS)}, callName) : data.stages;
  keys.replaceChildren();
  names.slice(0, 2 * COLOURS).forEach((name, index) => {
    const key = shape(keys, "span", {class: "key"});
    shape(key, "i", {class: `s${index % COLOURS}`});
    key.append(name);
  });
  if (names.length > 2 * COLOURS) shape(keys, "span", {class: "key"}, `and ${names.length - 2 * COLOURS} more`);
}

/** Shows a range of positions, moved and limited to lie inside the run. */
function show(start, end) {
  const range = Math.min(Math.max(end - start, FEWEST_CYCLES), axis.length);
  from = Math.min(Math.max(start, 0), axis.length - range);
  to = from + range;
  width = Math.max($("timeline").clientWidth, 2 * GUTTER);
  drawTimeline();
  drawMemory();
}

const showAll = () => show(0, axis.length);
const move = part => show(from + part * (to - from), to + part * (to - from));
const zoom = (factor, centre = (from + to) / 2) => show(centre - (centre - from) * factor, centre + (to - centre) * factor);

function showTip(event, lines) {
  const tip = $("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren();
  for (const [tag, text] of lines) if (text) shape(tip, tag, {}, text);
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  const below = event.clientY + 18;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 10}px`;
}

function listen(svg) {
  let drag = null;
  const xIn = event => Math.min(Math.max(event.clientX - svg.getBoundingClientRect().left, GUTTER), width);
  svg.onpointerdown = event => {
    if (event.button) return;
    drag = {x: xIn(event), box: event.shiftKey ? null : shape(svg, "rect", {class: "selection", height: "100%"})};
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = event => {
    const x = xIn(event), y = event.clientY - svg.getBoundingClientRect().top;
    if (drag?.box) {
      drag.box.setAttribute("x", Math.min(x, drag.x));
      drag.box.setAttribute("width", Math.abs(x - drag.x));
    } else if (drag) {
      move((drag.x - x) / (width - GUTTER));
      drag.x = x;
    }
    const row = !drag && x > GUTTER && rows[svg.id].find(row => row.top <= y && y <= row.bottom);
    showTip(event, row && row.describe(axis.cycle(positionAt(x))));
  };
  svg.onpointerup = svg.onpointercancel = event => {
    const x = xIn(event), selected = event.type === "pointerup" && drag?.box && Math.abs(x - drag.x) > 4;
    drag?.box?.remove();
    if (selected) show(positionAt(Math.min(x, drag.x)), positionAt(Math.max(x, drag.x)));
    drag = null;
  };
  svg.onpointerleave = event => showTip(event, null);
  svg.ondblclick = showAll;
  svg.addEventListener("wheel", event => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.sign(event.deltaY) / 5), positionAt(xIn(event)));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(event.deltaX / width);
    else return;
    event.preventDefault();
  }, {passive: false});
  const keys = {
    "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), "0": showAll,
    ArrowLeft: () => move(-0.2), ArrowRight: () => move(0.2),
  };
  svg.onkeydown = event => {
    if (event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  };
}

function applyChoices(changed) {
  for (const name of ["live", "costs", "tiles"]) {
    document.querySelectorAll(`[data-panel=${name}]`).forEach((panel, index) => panel.hidden = index !== chosen(name));
  }
  drawStageKeys();
  if (changed !== "axis") return show(from, to);
  axis = new Axis(data.cycles, chosen("axis") === 1 ? [] : data.shortened);
  showAll();
}

listen($("timeline"));
listen($("memory"));
$("zoom-in").onclick = () => zoom(0.5);
$("zoom-out").onclick = () => zoom(2);
$("zoom-all").onclick = showAll;
document.onchange = event => applyChoices(event.target.name);
applyChoices("axis");
new ResizeObserver(() => $("timeline").clientWidth !== width && show(from, to)).observe($("timeline").parentNode);
