// The overview of all heads, the chosen head's map, and the table of entropies.
const THUMBNAIL = 48, LABEL = 13, AXIS = 88;
const view = { kind: data.attention.at(-1), layer: data.chosen.layer, head: data.chosen.head };
const headCount = () => view.kind.entropy[0].length;

// One layer's codes: 0 is exactly nothing, and any other is one step beyond its weight.
async function unpack(text) {
  const binary = atob(text), packed = new Uint8Array(binary.length);
  for (let i = 0; i < packed.length; i++) packed[i] = binary.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const codes = new Int16Array(planes.length / 2);
  for (let i = 0; i < codes.length; i++) codes[i] = planes[i] | (planes[codes.length + i] << 8);
  return codes;
}

function codesOf(layer, head) {
  const size = view.kind.queries.length * view.kind.keys.length;
  return view.kind.codes[layer].subarray(head * size, (head + 1) * size);
}

function weightText(code) {
  if (Math.abs(code) === 1) return `under ${1 / data.steps}`;
  return code ? ((code - Math.sign(code)) / data.steps).toFixed(4) : "0";
}

// A pixel shows the largest weight that falls in it, so that thin lines survive in a thumbnail.
function paint(canvas, codes, most) {
  const queries = view.kind.queries.length, keys = view.kind.keys.length;
  const width = (canvas.width = Math.min(keys, most)), height = (canvas.height = Math.min(queries, most));
  const peaks = new Int16Array(width * height);
  for (let query = 0; query < queries; query++) {
    const start = Math.floor((query * height) / queries) * width;
    for (let key = 0; key < keys; key++) {
      const pixel = start + Math.floor((key * width) / keys);
      peaks[pixel] = Math.max(peaks[pixel], Math.abs(codes[query * keys + key]) - 1);
    }
  }
  const image = new ImageData(width, height);
  image.data.fill(255);
  peaks.forEach((peak, pixel) => {
    if (peak) image.data.set(BLUES[Math.round(255 * Math.sqrt(Math.min(peak / data.steps, 1)))], 4 * pixel);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function headNote(layer, head) {
  const flag = view.kind.flags[`${layer}.${head}`];
  const most = view.kind.maxEntropy.toFixed(2);
  return `entropy ${view.kind.entropy[layer][head].toFixed(2)} of ${most} bits${flag ? `, ${flag}` : ""}`;
}

function drawOverview() {
  const heads = range(headCount());
  const rows = view.kind.entropy.flatMap((_, layer) => [
    make("span", {}, layer),
    ...heads.map((head) => {
      const canvas = make("canvas");
      paint(canvas, codesOf(layer, head), THUMBNAIL);
      const title = `Layer ${layer}, head ${head}: ${headNote(layer, head)}`;
      const className = view.kind.flags[`${layer}.${head}`] ?? "";
      return make("button", { title, className, tabIndex: -1, onclick: () => chooseHead(layer, head) }, canvas);
    }),
  ]);
  byId("overview").style.gridTemplateColumns = `18px repeat(${heads.length}, minmax(22px, 110px))`;
  byId("overview").replaceChildren(make("span"), ...heads.map((head) => make("span", {}, head)), ...rows);
}

function drawEntropy() {
  const { entropy, maxEntropy, flags, verdict } = view.kind;
  const rows = entropy.map((heads, layer) => [
    `layer ${layer}`,
    ...heads.map((bits, head) => Object.assign(shaded(0.55 * (bits / maxEntropy || 0), bits.toFixed(2)), {
      className: flags[`${layer}.${head}`] ?? "",
      title: headNote(layer, head),
      onclick() {
        chooseHead(layer, head);
        byId("head-title").scrollIntoView();
      },
    })),
  ]);
  fillTable("entropy", ["", ...range(headCount()).map((head) => `head ${head}`)], rows);
  byId("verdict").textContent = verdict;
}

function drawAxes() {
  const { queries, keys, cross } = view.kind;
  const fit = Math.min((byId("frame").offsetWidth - AXIS - 2) / keys.length, 620 / queries.length, 44);
  const cell = byId("zoom").checked ? Math.max(fit, LABEL) : fit;
  const every = Math.ceil(LABEL / cell);
  const labels = (tokens, side) => tokens.flatMap((text, i) =>
    i % every ? [] : make("span", { title: text, style: `${side}: ${(i + 0.5) * cell}px` }, text));
  byId("keys").replaceChildren(...labels(keys, "left"));
  byId("queries").replaceChildren(...labels(queries, "top"));
  byId("corner").textContent = cross ? "source →\ntarget ↓" : "key →\nquery ↓";
  byId("plot").style = `width: ${cell * keys.length}px; height: ${cell * queries.length}px`;
  byId("zoom-label").hidden = fit >= LABEL;
  markRow();
}

function markRow() {
  const share = 100 / view.kind.queries.length;
  byId("row").style = `top: ${share * chosenToken[view.kind.stack]}%; height: ${share}%`;
}

function chooseHead(layer, head) {
  // The encoder and the decoder may differ in size, and an arrow key may point past the edge.
  view.layer = Math.max(0, Math.min(layer, view.kind.entropy.length - 1));
  view.head = Math.max(0, Math.min(head, headCount() - 1));
  const buttons = byId("overview").querySelectorAll("button");
  const chosen = view.layer * headCount() + view.head;
  press(buttons, chosen);
  buttons.forEach((button, i) => (button.tabIndex = i === chosen ? 0 : -1));
  byId("head-title").textContent = `Layer ${view.layer}, head ${view.head}`;
  byId("head-note").textContent = headNote(view.layer, view.head);
  paint(byId("weights"), codesOf(view.layer, view.head), Infinity);
  return buttons[chosen];
}

function chooseKind(kind) {
  view.kind = kind;
  for (const tabs of document.querySelectorAll(".tabs")) press(tabs.children, data.attention.indexOf(kind));
  drawOverview();
  drawEntropy();
  drawAxes();
  chooseHead(view.layer, view.head);
}

function cellUnder(event) {
  const box = byId("weights").getBoundingClientRect();
  const index = (along, tokens) => Math.max(0, Math.min(Math.floor(along * tokens.length), tokens.length - 1));
  return [
    index((event.clientY - box.top) / box.height, view.kind.queries),
    index((event.clientX - box.left) / box.width, view.kind.keys),
  ];
}

function showTip(event) {
  const { queries, keys } = view.kind, [query, key] = cellUnder(event), tip = byId("tip");
  const weight = weightText(codesOf(view.layer, view.head)[query * keys.length + key]);
  const token = (tokens, i) => make("bdi", {}, `${quoted(tokens[i])} (${i})`);
  tip.replaceChildren(token(queries, query), " reads ", token(keys, key), ": ", make("b", {}, weight));
  tip.hidden = false;
  tip.style.left = 0; // Measured where the window's edge cannot squeeze it.
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 12)}px`;
}

if (view.kind) {
  for (const kind of data.attention) kind.codes = await Promise.all(kind.packed.map(unpack));
  if (data.attention.length > 1) {
    for (const tabs of document.querySelectorAll(".tabs")) {
      tabs.append(...data.attention.map((kind) => make("button", { onclick: () => chooseKind(kind) }, kind.title)));
    }
  }
  chooseKind(view.kind);
  addEventListener("resize", drawAxes);
  addEventListener("token", markRow);
  byId("zoom").onchange = drawAxes;
  byId("plot").onpointermove = showTip;
  byId("plot").onpointerleave = () => (byId("tip").hidden = true);
  byId("plot").onclick = (event) =>
    chooseToken(data.streams.find((stream) => stream.name === view.kind.stack), cellUnder(event)[0]);
  byId("overview").onkeydown = (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    chooseHead(view.layer + step[0], view.head + step[1]).focus();
  };
}
document.body.dataset.ready = "true";
