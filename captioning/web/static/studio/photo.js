// The photo: its boxes, and drawing, moving and resizing them.

const SLIP = 4; // pixels that the pointer may move in a click
const SMALLEST = 0.01; // of a box's side, as a share of the photo's
const NUDGE = 0.01;
const HANDLES = [[0, 1], [2, 1], [0, 3], [2, 3]]; // the sides that each corner moves

const stage = document.getElementById("stage");
const photoSizes = new Map(); // a graph may have been made from a copy of another shape
let drag = null;

const extent = () => [view.sheet.graph.width, view.sheet.graph.height];
const asShares = (xyxy) => xyxy.map((value, side) => clamp(value / extent()[side % 2], 0, 1));

function photoFrame() {
  const { photo, modified } = view.place, size = photoSizes.get(photo);
  const image = html("img", { src: address("photo", { photo, modified }), alt: photo, draggable: false });
  const style = size ? `--aspect: ${size[0] / size[1]}` : "--aspect: 1; visibility: hidden";
  const frame = html("div", { class: "frame", style, "data-key": photo, "data-mode": view.mode }, image);
  if (!view.sheet || !size) return frame;

  const { graph } = view.sheet, names = boxNames(graph);
  const boxes = graph.boxes.map((box) => (box.key === drag?.key && drag.xyxy ? { ...box, xyxy: drag.xyxy } : box));
  const places = offers();
  const outlines = [
    ...[...boxes].sort((a, b) => area(b.xyxy) - area(a.xyxy)).map(({ key, xyxy }) =>
      svg("rect", { ...corners(xyxy), class: "region", ...boxMarks(key) })),
    ...places.map(({ xyxy, marks }) => svg("rect", { ...corners(xyxy), class: "region offer", ...marks })),
    drag?.key === null && drag.xyxy && svg("rect", { ...corners(drag.xyxy), class: "region offer" }),
  ];
  const tags = [
    ...boxes.map(({ key, xyxy }) => ({ text: shortened(names.get(key)), xyxy: asShares(xyxy), attributes: boxMarks(key) })),
    ...places.map(({ xyxy, tag, marks }) => ({ text: tag, xyxy: asShares(xyxy), attributes: marks })),
  ];
  const only = view.boxes.length === 1 && boxes.find(({ key }) => key === view.boxes[0]);
  const handles = (only ? HANDLES : []).map((sides, corner) => {
    const [x, y] = sides.map((side) => 100 * asShares(only.xyxy)[side]);
    return html("span", { class: "handle", "data-corner": corner, style: `left: ${x}%; top: ${y}%; ${coloured(only.key)}` });
  });
  const scale = Math.min(stage.clientWidth / size[0], stage.clientHeight / size[1]);
  return fill(frame, {},
    svg("svg", { class: "boxes", viewBox: `0 0 ${graph.width} ${graph.height}`, preserveAspectRatio: "none" }, outlines),
    tagLayer(tags, scale * size[0], scale * size[1]),
    handles);
}

/** The box moved by `shift`, as far as the photo allows. */
function moved(xyxy, shift) {
  const allowed = shift.map((step, axis) => clamp(step, Math.min(0, -xyxy[axis]), Math.max(0, extent()[axis] - xyxy[axis + 2])));
  return xyxy.map((value, side) => value + allowed[side % 2]);
}

/** The box with two of its `sides` moved by `shift`. One may cross its opposite. */
function resized(xyxy, sides, shift) {
  const result = [...xyxy];
  sides.forEach((side, axis) => {
    const size = extent()[axis], ends = [xyxy[side ^ 2], clamp(xyxy[side] + shift[axis], 0, size)];
    result[axis] = Math.min(...ends, (1 - SMALLEST) * size);
    result[axis + 2] = Math.max(...ends, result[axis] + SMALLEST * size);
  });
  return result;
}

function nudge(direction, resize) {
  if (view.boxes.length !== 1) return;
  const { key, xyxy } = boxOf(view.boxes[0]), shift = direction.map((sign, axis) => sign * NUDGE * extent()[axis]);
  changeBox(key, { xyxy: rounded(resize ? resized(xyxy, HANDLES[3], shift) : moved(xyxy, shift)) }, `nudge ${key}`);
}

function drawBox(xyxy) {
  addBox(UNNAMED, xyxy);
  focusOn("#editor input");
}

stage.addEventListener("load", ({ target }) => {
  photoSizes.set(target.alt, [target.naturalWidth, target.naturalHeight]);
  render();
}, true);

stage.addEventListener("pointerdown", (event) => {
  const frame = event.target.closest(".frame")?.getBoundingClientRect();
  if (!view.sheet || event.button || !frame) return;
  const { box, corner } = event.target.closest("[data-box], [data-corner]")?.dataset ?? {};
  const key = view.mode === "draw" ? null : corner ? view.boxes[0] : box ? +box : null;
  const start = [event.clientX, event.clientY], scale = [extent()[0] / frame.width, extent()[1] / frame.height];
  const point = [(start[0] - frame.left) * scale[0], (start[1] - frame.top) * scale[1]].map((v, i) => clamp(v, 0, extent()[i]));
  const from = key === null ? [...point, ...point] : boxOf(key).xyxy;
  drag = { sheet: view.sheet, key, start, scale, from, sides: key === null ? HANDLES[3] : HANDLES[corner], xyxy: null };
});

stage.addEventListener("pointermove", (event) => {
  if (!event.buttons) drag = null;
  if (!drag) return;
  const pixels = [event.clientX - drag.start[0], event.clientY - drag.start[1]];
  if (!drag.xyxy && Math.hypot(...pixels) < SLIP) return;
  clicking = false;
  stage.setPointerCapture(event.pointerId);
  const shift = pixels.map((step, axis) => step * drag.scale[axis]);
  drag.xyxy = drag.sides ? resized(drag.from, drag.sides, shift) : moved(drag.from, shift);
  render();
});

stage.addEventListener("pointerup", () => {
  const { key, xyxy } = drag ?? {};
  drag = null;
  if (!xyxy) return;
  if (key === null) drawBox(xyxy);
  else if (boxOf(key)) {
    changeBox(key, { xyxy: rounded(xyxy) });
    select([key]);
  }
  render();
});

stage.addEventListener("pointercancel", () => {
  drag = null;
  render();
});
