"use strict";
// Tags on a photo, and the diagram of a scene graph. Text only ever enters a page as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);

const TAG_HEIGHT = 17; // pixels
const MOST_ZOOM = 1.15; // of a small diagram
const TIP = 11; // an arrowhead's length

const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
const percent = (share) => `${Math.round(100 * share)}%`;
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const coloured = (box) => `--colour: ${data.colours[box % data.colours.length]}`;
const area = ([left, top, right, bottom]) => Math.max(0, right - left) * Math.max(0, bottom - top);
const overlap = (a, b) => area(a.map((side, i) => (i < 2 ? Math.max : Math.min)(side, b[i])));
const shortened = (name) => ([...name].length > 24 ? `${[...name].slice(0, 23).join("")}…` : name);
const corners = ([x, y, right, bottom]) => ({ x, y, width: right - x, height: bottom - y });

/** An attribute that is null or undefined is left out, and so is a child that is empty. */
function fill(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const ruler = document.createElement("canvas").getContext("2d");
function textWidth(text, font) {
  ruler.font = `${font} Inter, system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

const tagWidth = (text) => textWidth(text, "600 12px") + 8;

/** SVG text around a point. It is squeezed if it is wider than `room`. */
function centred(text, font, x, y, room, attributes = {}) {
  const squeeze = textWidth(text, font) > room + 0.5 && { textLength: room, lengthAdjust: "spacingAndGlyphs" };
  return svg("text", { x, y, ...squeeze, ...attributes }, text);
}

/**
 * A layer that names boxes on a photo of `width` by `height` pixels, as it is shown.
 *
 * A tag has its `text`, its box's `xyxy` as shares of the photo, and its element's `attributes`.
 * It takes the place that hides least of the boxes, and no other tag. If that is away from its box,
 * a line joins them. A tag that is to be `inside`, as a cell among cells must, chooses first and stays there.
 */
function tagLayer(tags, width, height) {
  const boxes = tags.map(({ xyxy }) => xyxy.map((share, side) => share * (side % 2 ? height : width)));
  const taken = [], elements = [];
  const turn = (number) => (tags[number].inside ? 0 : area(boxes[number]));
  for (const number of [...boxes.keys()].sort((a, b) => turn(a) - turn(b))) {
    const { text, attributes, inside } = tags[number], box = boxes[number];
    const w = Math.min(tagWidth(text), width);
    const cost = (place) =>
      taken.reduce((sum, other) => sum + 1000 * overlap(place, other), 0) +
      boxes.reduce((sum, other) => sum + 600 * (overlap(place, other) / Math.max(area(other), 1)) ** 1.5, 0) +
      (overlap(place.map((side, i) => side + (i < 2 ? -1 : 1)), box) < 3 ? 5 : 0) + // not even side by side
      Math.hypot(...gap(place, box));
    const places = inside ? placesWithin(box, w) : tagPlaces(box, w, width, height);
    const costs = places.map((place, rank) => cost(place) + rank / 100);
    const place = places[costs.indexOf(Math.min(...costs))];
    taken.push(place);
    const x = place[0] + w / 2, y = place[1] + TAG_HEIGHT / 2;
    const end = { x2: clamp(x, box[0], box[2]), y2: clamp(y, box[1], box[3]) };
    elements[number] = svg("g", { class: "tag", ...attributes },
      Math.hypot(...gap(place, box)) > 1 && svg("line", { x1: x, y1: y, ...end }),
      svg("rect", { ...corners(place), rx: 2 }),
      centred(text, "600 12px", x, y, w - 8));
  }
  return svg("svg", { class: "tags", viewBox: `0 0 ${width} ${height}`, "aria-hidden": true }, elements);
}

/** At the box's corners, outside and inside; and then ever further away. */
function tagPlaces([left, top, right, bottom], w, width, height) {
  const h = TAG_HEIGHT, places = [];
  for (let away = 0; away < 8 * h; away += h + 1)
    for (const y of [top - h - away, top + away, bottom + away, bottom - h - away])
      for (const x of [left, right - w, (left + right - w) / 2, right + away, left - w - away]) {
        const x1 = clamp(x, 0, width - w), y1 = clamp(y, 0, height - h);
        places.push([x1, y1, x1 + w, y1 + h]);
      }
  return places;
}

/** Along the box's top and bottom. A tag that is too large for the box is centred on it. */
function placesWithin([left, top, right, bottom], w) {
  const starts = (low, high) => (low <= high ? [low, high] : [(low + high) / 2]);
  return starts(top, bottom - TAG_HEIGHT).flatMap((y) => starts(left, right - w).map((x) => [x, y, x + w, y + TAG_HEIGHT]));
}

/** How far a tag is from its box's outline, across and down. */
function gap(tag, box) {
  const outside = [0, 1].map((i) => Math.max(0, tag[i] - box[i + 2], box[i] - tag[i + 2]));
  const inside = Math.min(...tag.map((side, i) => (i < 2 ? side - box[i] : box[i] - side)));
  return inside > 0 ? [inside, 0] : outside;
}

/** Draw Python's `diagram` in `room` pixels. `node(n)` and `link(n)` give each one's attributes. */
function drawDiagram(plan, room, node, link) {
  const size = plan.size.map((side, axis) => Math.max(side + 20, room[axis] / MOST_ZOOM));
  const viewBox = [...size.map((side, axis) => (plan.size[axis] - side) / 2), ...size].join(" ");
  const around = ([x, y, width, height]) => ({ x: x - width / 2, y: y - height / 2, width, height });

  const arrows = plan.links.map(({ curve: [start, control, end] }, number) => {
    const angle = Math.atan2(end[1] - control[1], end[0] - control[0]);
    const back = (turn) => [end[0] - TIP * Math.cos(angle + turn), end[1] - TIP * Math.sin(angle + turn)];
    const d = `M${start} Q${control} ${back(0).map((value, i) => (3 * value + end[i]) / 4)}`;
    return svg("g", { class: "edge arrow", ...link(number) },
      svg("path", { class: "reach", d }), svg("path", { class: "line", d }),
      svg("polygon", { points: [end, back(0.45), back(-0.45)].join(" ") }));
  });
  const labels = plan.links.map(({ text, place }, number) => svg("g", { class: "edge label", ...link(number) },
    svg("rect", { ...around(place), rx: 5 }), centred(text, "italic 15px", place[0], place[1], place[2])));
  const nodes = plan.nodes.map(({ text, note, place }, number) => {
    const [x, y, width] = place;
    return svg("g", { class: "node", ...node(number) },
      svg("rect", { ...around(place), rx: 15 }),
      centred(text, "600 15px", x, note ? y - 7 : y, width - 12),
      note && centred(note, "12px", x, y + 10, width - 12, { class: "note" }));
  });
  return svg("svg", { class: "diagram", viewBox, role: "img", "aria-label": "Scene graph" }, arrows, labels, nodes);
}
