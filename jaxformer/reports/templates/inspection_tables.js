// The tokens, the residual stream and the logit lens. Users' text is only ever set as text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const lastStream = data.streams.at(-1);
const chosenToken = Object.fromEntries(data.streams.map((s) => [s.name, s.tokens.length - 1]));
chosenToken[lastStream.name] = data.chosen.token;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const range = (count) => [...Array(count).keys()];
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const percent = (share) => `${(100 * share).toFixed(share < 0.095 ? 1 : 0)}%`;
const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const quoted = (token) => `“${token}”`;
const depthName = (depth) => (depth ? `layer ${depth - 1}` : "embedding");

// 256 colours from white through blue to navy, as [red, green, blue].
const BLUES = range(256).map((level) => {
  const stops = [[255, 255, 255], [75, 163, 217], [8, 48, 107]];
  const half = level < 128 ? 0 : 1, along = level / 127.5 - half;
  return stops[half].map((from, i) => Math.round(from + (stops[half + 1][i] - from) * along));
});

function shaded(darkness, ...children) {
  const cell = make("td", {}, ...children);
  cell.style.background = `rgb(${BLUES[Math.round(255 * Math.min(darkness, 1))]})`;
  if (darkness > 0.6) cell.style.color = "#fff";
  return cell;
}

function fillTable(id, titles, rows) {
  const head = make("tr", {}, ...titles.map((title) => make("th", {}, title)));
  const body = rows.map(([label, ...cells]) => make("tr", {}, make("th", {}, label), ...cells));
  byId(id).replaceChildren(make("thead", {}, head), make("tbody", {}, ...body));
}

function press(buttons, chosen) {
  [...buttons].forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
}

function drawStream(stream) {
  const token = chosenToken[stream.name];
  const lengths = stream.lengths.map((layer) => layer[token]);
  const updates = stream.updates.map((update) => update.lengths.map((layer) => layer[token]));
  const longest = largest([...lengths, ...updates.flat()]) || 1;

  function bar(length, colour, ...more) {
    const mark = make("i", { className: "bar" });
    mark.style.width = `calc((100% - 7.5em) * ${length / longest})`;
    if (colour) mark.style.background = `var(--${colour})`;
    return make("td", {}, mark, rounded(length), ...more);
  }

  const rows = lengths.map((length, layer) => {
    const isBlock = layer < lengths.length - 1;
    const cells = stream.updates.map(({ name }, i) => {
      if (!isBlock) return make("td");
      const share = make("small", {}, length ? percent(updates[i][layer] / length) : "");
      return bar(updates[i][layer], name, share);
    });
    return [isBlock ? `layer ${layer}` : "end", bar(length), ...cells];
  });
  const titles = ["", "Stream", ...stream.updates.map((update) => update.title)];
  fillTable(`${stream.name}-stream`, titles, rows);
  const side = data.streams.length === 1 ? "Token" : stream === lastStream ? "Target token" : "Source token";
  const growth = lengths[0] ? `ends at ${rounded(lengths.at(-1) / lengths[0])} times its first length` : "";
  byId(`${stream.name}-growth`).replaceChildren(
    `${side} ${token}, ${quoted(stream.tokens[token])} `, make("small", {}, growth),
  );
}

function prediction(depth, token, rank) {
  const probability = data.lens.probabilities[depth][token][rank];
  const name = make("bdi", {}, data.lens.names[data.lens.ids[depth][token][rank]]);
  return shaded(probability, name, make("small", {}, percent(probability)));
}

function drawLens() {
  const decodes = lastStream.name === "decoder";
  const token = decodes ? chosenToken.decoder : 0;
  const ranks = range(data.lens.ids[0][0].length);
  const rows = data.lens.ids.map((_, depth) => [
    depthName(depth), ...ranks.map((rank) => prediction(depth, token, rank)),
  ]);
  fillTable("lens", ["After", ...ranks.map((rank) => `Choice ${rank + 1}`)], rows);
  const next = lastStream.tokens[token + 1];
  byId("lens-title").replaceChildren(
    decodes ? `After token ${token}, ${quoted(lastStream.tokens[token])} ` : "The label of the whole text",
    make("small", {}, decodes && next ? `the text goes on with ${quoted(next)}` : ""),
  );
}

function chooseToken(stream, token) {
  chosenToken[stream.name] = token;
  press(byId(`${stream.name}-tokens`).children, token);
  drawStream(stream);
  if (data.lens) drawLens();
  dispatchEvent(new Event("token"));
}

for (const stream of data.streams) {
  const buttons = stream.tokens.map((text, i) =>
    make("button", { title: `token ${i}`, onclick: () => chooseToken(stream, i) }, text));
  byId(`${stream.name}-tokens`).append(...buttons);
  chooseToken(stream, chosenToken[stream.name]);
}

// Thousands of cells, so they are made only on request.
byId("lens-details")?.addEventListener("toggle", () => {
  const rows = data.lens.ids.map((tokens, depth) => [
    depthName(depth), ...tokens.map((_, token) => prediction(depth, token, 0)),
  ]);
  fillTable("lens-all", ["After", ...lastStream.tokens], rows);
}, { once: true });

