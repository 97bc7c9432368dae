// The places that Find offers. One that has a box already is not doubled unless the user says so.

const SAME_PLACE = { named: 0.5, other: 0.7 }; // the overlap with a box of that name, and of another

/** Each place, with the box that is there (its `twin`), its `tag` on the photo, and what a click on it does. */
function offers() {
  const { places = [] } = view.found ?? {}, { graph } = view.sheet, names = boxNames(graph);
  return places.map(({ xyxy, score, name = view.found.name }, number) => { // a phrase's places have names of their own
    const near = (least) => graph.boxes.filter((box) => iou(box.xyxy, xyxy) >= least).sort((a, b) => iou(b.xyxy, xyxy) - iou(a.xyxy, xyxy));
    const named = near(SAME_PLACE.named).find(({ label }) => label.toLowerCase() === name.toLowerCase());
    const twin = named ?? near(SAME_PLACE.other)[0], old = twin && shortened(names.get(twin.key));
    const [tag, verb] = named ? [`${old} is here`, `select ${old}`]
      : twin ? [`${old} → ${shortened(name)}?`, `rename ${old}`] : [`${shortened(name)}?`, "add"];
    return {
      xyxy, name, twin, isNamed: Boolean(named), tag: `${number + 1}: ${tag}`, text: `${number + 1} (${percent(score)}): ${verb}`,
      marks: { "data-act": twin ? "takeOver" : "take", "data-place": number },
    };
  });
}

function foundPlaces() {
  const { name, places } = view.found;
  if (!places) return html("small", {}, `Looking for ${name}…`);
  if (!places.length) return html("span", {}, `Nothing found for “${name}”. Try other words, or draw a box.`);
  return [
    html("small", {}, `Found ${name}:`),
    offers().map(({ text, marks, twin, isNamed }, number) => [
      button(null, text, { class: "chip", ...marks }),
      twin && !isNamed && button("take", "or add", { class: "chip", "data-place": number, "aria-label": `Add place ${number + 1} as another box` }),
    ]),
  ];
}
