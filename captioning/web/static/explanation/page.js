// Each part of a card is a function of (scene, on). It returns its element, and gives `on` what to
// do when a word is chosen.

const BRANCHES = {
  explicit: ["Explicit branch", "Gated GCN, along the edges"],
  implicit: ["Implicit branch", "Region BERT, all against all"],
  regions: ["Attention", "over the regions"],
};
const LISTED = 3; // rows under a picture
const VEIL = 400; // pixels a side
const GREY = 140; // of the veil: black would hide a dark photo, and white a bright one
const NAMED = 8; // of the boxes that a diagram leaves out
const TAGGED = 0.3; // a region is named on the photo from this share of the strongest one's weight

// A plug-in may call a branch "explicit" without having a Gated GCN.
const hasGates = (scene, branch) => branch === "explicit" && scene.boxes.every((box) => box.self_gate);
const light = (element, level) => element.style.setProperty("--light", level.toFixed(3));
const relative = (values) => values.map((value) => value / Math.max(...values, 1e-9));
const byWeight = (items) => [...items].sort((a, b) => b.weight - a.weight);

/** The mean of numbers, or of lists or objects of them. Text is dropped. */
function mean(items) {
  const [first] = items;
  if (typeof first === "string") return undefined;
  if (typeof first === "number") return items.reduce((a, b) => a + b) / items.length;
  const entries = Object.keys(first).map((key) => [key, mean(items.map((item) => item[key]))]);
  return Array.isArray(first) ? entries.map(([, value]) => value) : Object.fromEntries(entries);
}

/** Which words of each list are outside the two lists' longest common subsequence. */
function differences(a, b) {
  const common = Array.from({ length: a.length + 1 }, () => Array(b.length + 1).fill(0));
  for (let i = a.length - 1; i >= 0; i--)
    for (let j = b.length - 1; j >= 0; j--)
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const changed = [a.map(() => true), b.map(() => true)];
  for (let i = 0, j = 0; i < a.length && j < b.length; ) {
    if (a[i] === b[j]) changed[0][i++] = changed[1][j++] = false;
    else if (common[i + 1][j] >= common[i][j + 1]) i++;
    else j++;
  }
  return changed;
}

function card(scene) {
  const listeners = [];
  const on = (listener) => listeners.push(listener);
  const overall = mean(scene.words);
  const chosen = { pointed: null, focused: null, kept: null }; // the first that is set is shown
  function choose(change) {
    Object.assign(chosen, change);
    const step = chosen.pointed ?? chosen.focused ?? chosen.kept ?? -1;
    listeners.forEach((listener) => listener(scene.words[step] ?? overall, step));
  }
  const branches = Object.keys(overall.attention);
  const element = html(
    "article", {},
    html("h2", {}, String(scene.image_id)),
    html("div", { class: "text" }, sentences(scene, on, chosen, choose)),
    meters(scene, on),
    html("div", { class: "panels", style: `--branches: ${branches.length}` },
      branches.map((branch) => photoPanel(scene, on, branch)),
      graphPanel(scene, on, branches[0])),
  );
  choose({});
  new ResizeObserver(() => choose({})).observe(element); // tags are placed in pixels
  addEventListener("beforeprint", () => chosen.kept === null || choose({ pointed: null, focused: null }));
  addEventListener("keydown", ({ key }) => {
    if (key === "Escape" && currentCard() === element) choose({ pointed: null, focused: null, kept: null });
  });
  element.addEventListener("focusin", ({ target, relatedTarget }) => {
    if (!target.matches(":focus-visible") || element.contains(relatedTarget)) return;
    element.scrollIntoView({ block: element.offsetHeight <= innerHeight ? "nearest" : "start" });
  });
  return element;
}

/** The card that has the focus if that is in view, and else the one that fills most of the window. */
function currentCard() {
  const seen = (card) => {
    const { top, bottom } = card.getBoundingClientRect();
    return Math.min(bottom, innerHeight) - Math.max(top, 0);
  };
  const focused = document.activeElement.closest("article");
  if (focused && seen(focused) > 0) return focused;
  return [...document.querySelectorAll("article")].reduce((a, b) => (seen(b) > seen(a) ? b : a));
}

/** A paragraph with an element for each word. To a browser these have no direction, so marks give them their words'. */
function paragraph(name, elements) {
  let mark = "";
  const marks = elements.map(({ textContent: word }) => {
    const [letter] = word.match(/\p{L}/u) ?? [];
    if (letter) mark = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/.test(letter) ? "\u200f" : "\u200e";
    return letter || /\p{N}/u.test(word) ? mark : "";
  });
  if (new Set(marks.filter(Boolean)).size < 2) return html("p", { class: name, dir: "auto" }, elements);
  return html("p", { class: `${name} mixed`, dir: "auto" }, elements.map((element, n) => [marks[n], element, marks[n]]));
}

function sentences(scene, on, chosen, choose) {
  const [dropped, added] = differences(scene.draft ?? [], scene.words.map(({ word }) => word));
  const buttons = scene.words.map(({ word, explicit_share: share }, step) => {
    const button = html("button", { class: "word", type: "button" }, word);
    button.classList.toggle("changed", "draft" in scene && added[step]);
    if (share !== undefined) button.style.setProperty("--share", percent(share));
    button.onpointermove = () => chosen.pointed === step || choose({ pointed: step });
    button.onfocus = () => button.matches(":focus-visible") && choose({ pointed: null, focused: step });
    button.onblur = () => choose({ focused: null });
    button.onclick = () => choose({ kept: chosen.kept === step ? null : step });
    button.onkeydown = ({ key }) => {
      const ahead = getComputedStyle(button).direction === "rtl" ? -1 : 1;
      buttons[step + { ArrowLeft: -ahead, ArrowRight: ahead }[key]]?.focus();
    };
    on((_, shown) => {
      button.classList.toggle("chosen", shown === step);
      button.setAttribute("aria-pressed", chosen.kept === step);
    });
    return button;
  });
  const caption = paragraph("caption", buttons);
  caption.onpointerleave = () => choose({ pointed: null });
  if (!scene.draft) return caption;

  const draft = scene.draft.map((word, place) => {
    const element = html("span", { class: dropped[place] ? "changed" : "" }, word);
    on((word, step) => light(element, step < 0 ? 0 : relative(word.draft_attention)[place]));
    return element;
  });
  return html(
    "div", { class: "revised" },
    html("h3", {}, "Draft"), paragraph("draft", draft),
    html("h3", {}, "Revision"), caption,
  );
}

function meters(scene, on) {
  const split = (left, right) => (share) => `${left} ${percent(share)} · ${right} ${percent(1 - share)}`;
  const paths = (share, word) =>
    `${percent(share)} (primary ${percent(word.primary_probability)}, refined ${percent(word.refined_probability)})`;
  const rows = [
    ["probability", "Probability", scene.draft ? paths : percent],
    ["explicit_share", "Balance", split("explicit", "implicit")],
    ["draft_gate", "DUPLEX gate", split("draft", "state")],
    ["primary_share", "Fusion", split("primary", "refined")],
  ].filter(([key]) => key in scene.words[0]);
  return html("div", { class: "meters" }, rows.map(([key, name, describe]) => {
    const value = html("span", { class: "value" });
    const meter = html("div", { class: `meter ${key}` }, html("b", {}, name), value);
    on((word) => {
      value.textContent = describe(word[key], word);
      meter.style.setProperty("--share", percent(word[key]));
    });
    return meter;
  }));
}

function cellName(cell, count) {
  const side = Math.sqrt(count), row = Math.floor(cell / side), column = cell % side;
  if (side !== 3) return `cell in row ${row + 1}, column ${column + 1}`;
  return cell === 4 ? "centre cell" : `${["top ", "", "bottom "][row]}${["left ", "", "right "][column]}cell`;
}

function photoPanel(scene, on, branch) {
  const { width, height } = scene;
  const regions = [
    { kind: "image", name: "whole image", xyxy: [0, 0, width, height] },
    ...scene.cells.map((xyxy, cell) => ({ kind: "cell", name: cellName(cell, scene.cells.length), xyxy })),
    ...scene.boxes.map(({ xyxy }, box) => ({ kind: "box", name: scene.diagram.names[box], xyxy, style: coloured(box) })),
  ];
  for (const region of regions) {
    region.shares = region.xyxy.map((value, side) => clamp(value / (side % 2 ? height : width), 0, 1));
    region.outline = svg("rect", { ...corners(region.xyxy), class: `region ${region.kind}`, style: region.style });
  }
  const veil = html("canvas", { class: "veil", width: 1, height: 1 });
  const frame = html(
    "div", { class: scene.photo ? "frame" : "frame blank", style: `--aspect: ${width / height}` },
    scene.photo && html("img", { src: scene.photo, alt: scene.caption }),
    veil,
    svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": true },
      regions.map(({ outline }) => outline)),
  );
  const list = html("ol", { class: "list" });
  on((word, step) => {
    const { image, cells, boxes } = word.attention[branch];
    const weights = [image, ...cells, ...boxes];
    relative(weights).forEach((level, i) => {
      Object.assign(regions[i], { level, weight: weights[i] });
      light(regions[i].outline, level);
    });
    frame.classList.toggle("lit", step >= 0);
    const top = byWeight(regions).slice(0, LISTED);
    list.replaceChildren(heading("region", "share of the attention"), ...top.map(({ kind, name, style, weight }) =>
      row([html("i", { class: kind, style }), name], percent(weight), weight)));
    frame.querySelector(".tags")?.remove();
    if (step < 0) return;
    shade(veil, regions);
    const tags = top.filter(({ level }) => level >= TAGGED).map((region) => ({
      text: tagText(region, frame.clientWidth),
      inside: region.kind === "cell",
      xyxy: region.shares,
      attributes: { style: region.style, "data-region": regions.indexOf(region) },
    }));
    frame.append(tagLayer(tags, frame.clientWidth, frame.clientHeight));
  });
  const known = Object.hasOwn(BRANCHES, branch);
  if (!known) return panel("regions", branch, BRANCHES.regions[1], frame, list);
  const [title, subtitle] = BRANCHES[branch];
  return panel(branch, title, branch === "explicit" && !hasGates(scene, branch) ? "" : subtitle, frame, list);
}

/** A cell's tag says less where it would reach into the next cell. */
function tagText({ kind, name, weight, shares }, photoWidth) {
  const share = percent(weight), full = `${shortened(name)}: ${share}`;
  if (kind !== "cell") return full;
  return [full, `cell: ${share}`].find((text) => tagWidth(text) <= (shares[2] - shares[0]) * photoWidth) ?? share;
}

/** Veil each point the more, the less attention went to the regions that cover it. */
function shade(canvas, regions) {
  const sums = new Float32Array(VEIL * VEIL);
  for (const { shares, weight } of regions) {
    const [left, top, right, bottom] = shares.map((share) => Math.round(VEIL * share));
    for (let y = top; y < bottom; y++) for (let x = left; x < right; x++) sums[y * VEIL + x] += weight;
  }
  const most = sums.reduce((a, b) => Math.max(a, b)), pixels = new ImageData(VEIL, VEIL);
  pixels.data.fill(GREY);
  sums.forEach((sum, i) => (pixels.data[4 * i + 3] = most && 255 * (1 - (sum / most) ** 1.5)));
  canvas.width = canvas.height = VEIL;
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

function graphPanel(scene, on, branch) {
  const { names, boxes, relations, room } = scene.diagram;
  const gated = hasGates(scene, branch), total = scene.relations.length;
  const list = html("ol", { class: "list" });
  if (!boxes.length) return panel("graph", "Scene graph", "no objects found", "", list);

  const picture = drawDiagram(scene.diagram, room,
    (n) => ({ "data-box": boxes[n], style: coloured(boxes[n]) }),
    (n) => ({ "data-relation": relations[n] }));
  const edges = [...picture.querySelectorAll(".edge")];
  for (const edge of gated ? edges : []) {
    const { subject, object, gates } = scene.relations[edge.dataset.relation];
    edge.append(svg("title", {}, `gate ${gates.forward.at(-1).toFixed(2)} into ${names[object]}, ` +
      `${gates.backward.at(-1).toFixed(2)} into ${names[subject]}`));
  }

  on((word, step) => {
    const attention = word.attention[branch].boxes, levels = relative(attention);
    picture.classList.toggle("lit", step >= 0);
    for (const node of picture.querySelectorAll(".node")) light(node, levels[node.dataset.box]);
    if (!gated || !total) return;
    const messages = scene.relations.map((relation, number) =>
      [["forward", relation.object], ["backward", relation.subject]].map(([direction, into]) => {
        const gate = relation.gates[direction].at(-1);
        return { ...relation, into, gate, weight: gate * attention[into], drawn: relations.includes(number) };
      }));
    const flows = relative(messages.map(([forward, backward]) => forward.weight + backward.weight));
    for (const edge of edges) light(edge, flows[edge.dataset.relation]);
    const ranked = byWeight(messages.flat()), hidden = ranked.find(({ drawn }) => !drawn);
    const rows = ranked.filter(({ drawn }) => drawn).slice(0, LISTED).map((message) => {
      const { subject, predicate, object, into, gate, weight } = message;
      const end = (box) => html(box === into ? "b" : "span", {}, names[box]);
      const figures = `${gate.toFixed(2)} × ${percent(attention[into])} = ${percent(weight)}`;
      return row([end(subject), html("em", {}, ` ${predicate} `), end(object)], figures, weight, "relation");
    });
    if (hidden) rows.push(row(`${total - relations.length} not drawn`, `up to ${percent(hidden.weight)}`, 0, "rest"));
    list.replaceChildren(heading("relation", "gate × attention on the bold box"), ...rows);
  });

  const drawn = relations.length < total ? `${relations.length} of ${total} relations` : "every relation";
  const subtitle = total ? `${drawn}, ${gated ? "with" : "without"} gates` : "no relations found";
  const absent = names.filter((_, box) => !boxes.includes(box));
  const more = absent.length > NAMED ? ` and ${absent.length - NAMED} more` : "";
  const remark = absent.length && html("small", { class: "absent" }, `Boxes not drawn: ${absent.slice(0, NAMED).join(", ")}${more}`);
  return panel("graph", "Scene graph", subtitle, picture, list, remark);
}

function heading(left, right) {
  return html("li", { class: "heading" }, html("span", {}, left), html("span", {}, right));
}

function row(name, figures, weight, kind = "entry") {
  return html("li", { class: kind, style: `--share: ${percent(weight)}` },
    html("span", { class: "name" }, name), html("span", { class: "value" }, figures));
}

function panel(kind, title, subtitle, picture, ...below) {
  return html("section", { class: `panel ${kind}` },
    html("h3", {}, title, " ", html("small", {}, subtitle)),
    html("div", { class: "picture" }, picture),
    html("div", {}, below));
}

/** The parts that a page's models have. The help speaks of no others. */
function parts(scene) {
  const [word] = scene.words;
  return [
    ...Object.keys(word.attention),
    hasGates(scene, Object.keys(word.attention)[0]) && scene.relations.length && "gates",
    "explicit_share" in word && "balance",
    scene.draft && "draft",
    scene.cells.length && "cells",
  ];
}

const present = new Set(data.scenes.flatMap(parts));
for (const help of document.querySelectorAll("[data-needs]"))
  if (!help.dataset.needs.split(" ").every((part) => present.has(part))) help.remove();
document.getElementById("note").textContent = data.note;
document.querySelector("main").append(...data.scenes.map(card));

addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
  const sibling = { n: "nextElementSibling", p: "previousElementSibling" }[key.toLowerCase()];
  const next = sibling && !(ctrlKey || metaKey || altKey) && currentCard()[sibling];
  if (!next) return;
  next.querySelector(".word").focus({ preventScroll: true });
  next.scrollIntoView();
});
