// The rest of the page, as functions of `view`. A control names its action in data-act, and whatever
// shows a box or a relation names its key in data-box or data-relation.

const MOST_DRAWN = 24; // relations

const board = document.getElementById("board");
const button = (act, text, attributes = {}) => html("button", { type: "button", "data-act": act, ...attributes }, text);
const submitButton = (text) => html("button", {}, text);
const unless = (possible) => ({ "aria-disabled": !possible }); // a disabled button would lose the focus
const certainty = ({ stated, score = 1 }) => (stated ? Number.MAX_VALUE : score);
const surestFirst = (relations) => relations.toSorted((a, b) => certainty(b) - certainty(a));

function drawnRelations({ relations }) {
  const drawn = surestFirst(relations.filter(({ subject, object }) => subject !== object)).slice(0, MOST_DRAWN);
  return relations.filter((relation) => drawn.includes(relation));
}

function boxMarks(key) {
  const marks = { "data-act": "pick", "data-box": key, "data-key": `box ${key}`, style: coloured(key) };
  return { ...marks, "data-selected": view.boxes.includes(key) ? "" : null };
}

function relationMarks(key) {
  return { "data-act": "pickRelation", "data-relation": key, "data-selected": view.relation === key ? "" : null };
}

/** A draft has only the models' guesses, whether or not it has a file. */
function saveState({ graph, version, trouble, held, unsaved, past }) {
  if (trouble || held.length) return "Not saved";
  if (unsaved) return "Saving";
  const edited = past.length || graph.reviewed || [...graph.boxes, ...graph.relations].some(({ stated }) => stated);
  return version && edited ? "Saved" : "Draft";
}

function bar() {
  const { place, sheet, total } = view, state = sheet ? saveState(sheet) : "";
  return [
    html("h1", {}, "Studio"),
    html("nav", { class: "tools" },
      button("previous", "←", { "aria-label": "Previous photo", title: "Previous photo (P)", ...unless(place.previous) }),
      button("browse", place.photo, { class: "current", title: "All photos (G)" }),
      button("next", "→", { "aria-label": "Next photo", title: "Next photo (N)", ...unless(place.next) }),
      html("small", { id: "position" }, (place.number + 1).toLocaleString("en"), total && ` of ${total.toLocaleString("en")}`)),
    learnControls(),
    html("small", { id: "merged", role: "status" }, sheet?.merged && "Updated from another tab or program"),
    html("span", { id: "saved", role: "status", "data-state": state }, state),
    html("span", { id: "review", "data-done": sheet?.graph.reviewed }, sheet && (sheet.graph.reviewed ? "Reviewed" : "To review")),
    html("span", { class: "tools" },
      button("undo", "Undo", { title: "Ctrl+Z", ...unless(sheet?.past.length) }),
      button("redo", "Redo", { title: "Ctrl+Y", ...unless(sheet?.future.length) }),
      button("accept", "Accept", { title: "Save all that is shown as true, and the photo as reviewed (A)" }),
      button("help", "Help", { title: "?" })),
  ];
}

/** A held change in words: what it would put in, and what it would delete. */
function heldText({ from, to }) {
  const listed = (graph, isListed) => {
    const names = boxNames(graph), rows = (kind) => graph[kind].filter((item) => isListed(item, kind));
    return [
      ...rows("boxes").map(({ key, attributes }) => [...attributes, names.get(key)]),
      ...rows("relations").map(({ subject, predicate, object }) => [names.get(subject), predicate, names.get(object)]),
    ].map((words) => words.join(" ")).join(", ");
  };
  const put = listed(to, (item, kind) => differsFrom(from[kind], item));
  const deleted = listed(from, ({ key }, kind) => !withKey(to[kind], key));
  return [put, deleted && `deleting ${deleted}`].filter(Boolean).join("; ");
}

function notices() {
  const notice = (text, ...buttons) => html("p", { class: "tools" }, html("span", {}, text), buttons);
  return [
    view.restarted && notice("The studio has been restarted. Paste the new address that it printed into this tab's address bar, and agree to leave if you are asked. Unsaved changes stay in this tab, and are saved then."),
    learnedNotice(),
    view.failure && notice(view.failure),
    view.notice && notice(view.notice, button("dismiss", "Dismiss")),
    [...sheets.values()].map(({ photo, trouble, held }) => [
      trouble && notice(`${photo} is not saved: ${trouble}`,
        !view.restarted && trouble !== STOPPED && button("retry", "Try again", { "data-photo": photo }),
        button("discard", "Discard my changes", { "data-photo": photo })),
      held.length && notice(`${photo} was changed in another tab or program. Your changes are merged in, except where they clash: ${held.map(heldText).join("; ")}.`,
        button("restore", "Put mine back", { "data-photo": photo }), button("dismiss", "Keep theirs", { "data-photo": photo })),
    ]),
  ];
}

const REASONS = {
  stated: ": what you have stated",
  latest: ": your latest correction, as all that you have stated would not fit a sentence",
  largest: ": among the largest, as all that you have stated would not fit a sentence",
};

function captionPanel() {
  const { value, error, graph, stale } = answers.caption.current();
  const names = graph && boxNames(graph);
  const about = !value ? "" : value.about.length ? `about ${value.about.map((n) => names.get(graph.boxes[n].key)).join(", ")}`
    : value.whole ? "of the whole graph" : "of the photo; select something for a caption about it";
  const waiting = view.failure ? "" : "Looking at the photo…";
  return [
    html("div", { class: "tools" },
      html("h2", {}, "Caption ", html("small", { id: "about" }, about), html("small", { id: "why" }, value?.about.length && REASONS[value.why])),
      data.steerable && button("whole", "Say the whole graph", { "aria-pressed": view.whole })),
    html("p", { id: "sentence", dir: "auto", "aria-live": "polite", "aria-busy": stale, class: value ? null : "none" },
      value ? phrases(value, graph) : error ?? waiting),
  ];
}

/** The caption, with a span for each phrase that has a box, and each predicate that is said. */
function phrases({ text, mentions }, graph) {
  const letters = [...text], between = (start, stop) => letters.slice(start, stop).join("");
  const boxed = mentions.filter(({ box }) => box !== null);
  const keys = ({ box, others }) => [box, ...others].map((number) => graph.boxes[number].key);
  const parts = boxed.map((mention, place) => {
    const before = between(boxed[place - 1]?.span[1], mention.span[0]), earlier = boxed.slice(0, place).flatMap(keys);
    const at = ({ predicate }) => ` ${before.toLowerCase()} `.indexOf(` ${predicate.toLowerCase()} `);
    const said = graph.relations.find((own) => keys(mention).includes(own.object) && earlier.includes(own.subject) && at(own) >= 0);
    const stop = said && at(said) + said.predicate.length;
    return [
      said ? [before.slice(0, at(said)), html("span", relationMarks(said.key), before.slice(at(said), stop)), before.slice(stop)] : before,
      html("span", { ...boxMarks(keys(mention)[0]), "data-box": keys(mention).join(" "), "data-key": null }, between(...mention.span)),
    ];
  });
  return [parts, between(boxed.at(-1)?.span[1])];
}

/** A text field that does `act` on Enter and, in the editor, also when it is left. Its `control` counts as part of it. */
function field(act, label, attributes, control) {
  const key = [act, view.place.photo, ...(act === "find" ? [] : [...view.boxes, view.relation])].join();
  return html("form", { class: "tools", "data-submit": act, "data-key": key },
    html("input", { "aria-label": label, placeholder: label, autocomplete: "off", dir: "auto", maxlength: data.limits.letters, ...attributes }),
    control);
}

function photoTools() {
  return [
    html("h2", {}, "Photo"),
    button("draw", "Draw a box", { "aria-pressed": view.mode === "draw", title: "B", ...unless(view.sheet) }),
    field("find", "Look for a name or phrase", { id: "wanted" }, submitButton("Find")),
  ];
}

function underPhoto() {
  if (view.mode === "draw") return html("small", {}, "Drag on the photo, or press Enter for a box to move with the arrow keys.");
  return view.found && view.sheet ? foundPlaces() : [];
}

function graphTools() {
  return [
    html("h2", {}, "Scene graph"),
    html("small", {}, "Save as"),
    ["png", "svg", "pdf"].map((kind) => button("figure", kind.toUpperCase(), { "data-kind": kind, title: "The photo, its graph and the caption", ...unless(view.sheet) })),
  ];
}

function graphPicture() {
  const { value, error, graph, stale } = answers.diagram.current();
  if (!value?.nodes.length) return html("small", {}, error ?? (value ? "No objects. Draw a box, or look for a name." : ""));
  const links = drawnRelations(graph);
  const picture = drawDiagram(value, [board.clientWidth, board.clientHeight],
    (number) => boxMarks(graph.boxes[number].key), (number) => relationMarks(links[number].key));
  return fill(picture, { "aria-busy": stale });
}

/** The model's words that are not `taken`. The row keeps its room while they are on their way. */
function suggested(kind, act, taken) {
  const { value, selection } = answers.suggestions.current();
  const words = (selection === selectionKey() && value?.[kind]) || [];
  return html("div", { class: `chips ${kind}`, role: "group", "aria-label": `Suggested ${kind}` },
    words.filter((word) => !taken.includes(word)).map((word) => button(act, word, { class: "chip", "data-word": word, "data-key": word })));
}

const selectionKey = () => JSON.stringify([view.boxes, view.relation]);

function editor() {
  if (!view.sheet) return [];
  const names = boxNames(view.sheet.graph);
  const name = (key) => html("span", { class: "pill", "data-box": key, style: coloured(key) }, names.get(key));
  const remove = button("remove", "Delete", { title: "Delete" });
  const ends = view.relation !== null ? relationOf(view.relation) : view.boxes.length === 2 && { subject: view.boxes[0], object: view.boxes[1] };
  if (view.mode === "relate")
    return [html("h2", {}, "New relation"), html("p", {}, name(view.boxes[0]), " is its subject. Now choose its object."), button("clear", "Cancel")];
  if (ends) {
    const { subject, predicate, object } = ends, exists = view.relation !== null;
    return [
      html("h2", {}, exists ? "Relation" : "New relation"),
      html("p", {}, name(subject), " → ", name(object)),
      field("relate", "Predicate", { list: "predicates", value: predicate }, !exists && submitButton("Add")),
      suggested("predicates", "relate", [predicate]),
      html("div", { class: "tools" }, button("reverse", "Reverse", { title: "R" }), exists ? remove : button("remove", "Delete both boxes")),
    ];
  }
  if (view.boxes.length > 2) return [html("h2", {}, `${view.boxes.length} objects`), html("p", {}, view.boxes.map(name)), remove];
  if (!view.boxes.length)
    return html("p", { class: "hint" }, "Click a box or a relation to correct it, and for a caption about it. Shift-click two boxes to relate them.");
  const { label, attributes } = boxOf(view.boxes[0]);
  return [
    html("h2", {}, "Object"),
    field("rename", "Name", { list: "names", value: label === UNNAMED ? "" : label }),
    suggested("names", "rename", [label]),
    html("h2", {}, "Attributes"),
    attributes.map((word, place) => html("div", { "data-key": word },
      field("reword", `Attribute ${place + 1}`, { list: "attributes", value: word, "data-old": word },
        button("reword", "×", { "aria-label": `Delete ${word}`, "data-old": word })))),
    field("describe", "New attribute", { list: "attributes" }, submitButton("Add")),
    suggested("attributes", "describe", attributes),
    html("div", { class: "tools" }, button("link", "Add a relation", { title: "L", ...unless(names.size > 1) }), remove),
  ];
}

function lists() {
  if (!view.sheet) return [];
  const graph = shownGraph(), names = boxNames(graph), drawn = drawnRelations(graph), weak = weakGuesses(view.sheet).length;
  const guess = ({ stated, score }) => !stated && score !== undefined && html("small", { title: "How sure the model is" }, percent(score));
  const row = (relation) => {
    const { key, subject, predicate, object } = relation;
    const marks = { ...relationMarks(key), class: "row", "data-key": key, "aria-pressed": view.relation === key };
    return button(null, [html("span", {}, names.get(subject), html("em", {}, ` ${predicate} `), names.get(object)), guess(relation)], marks);
  };
  const others = graph.relations.filter((relation) => !drawn.includes(relation));
  return [
    html("h2", {}, "Objects"),
    html("div", { id: "objects", class: "chips" }, [...graph.boxes].sort((a, b) => a.key - b.key).map((box) =>
      button(null, names.get(box.key), { ...boxMarks(box.key), class: "pill", "aria-pressed": view.boxes.includes(box.key) }))),
    html("h2", {}, "Relations"),
    weak && html("div", { class: "tools" },
      button("showWeak", `Show ${weak} weak ${weak > 1 ? "guesses" : "guess"}`, { "aria-pressed": view.showWeak }),
      view.showWeak && button("pare", weak > 1 ? "Delete them" : "Delete it")),
    html("div", { id: "relations" }, drawn.length ? drawn.map(row) : html("small", {}, "None yet.")),
    others.length && [html("h2", {}, "Not drawn"), html("div", { id: "others" }, others.map(row))],
  ];
}

function thumbnails({ photos }) {
  if (!photos.length) return html("small", {}, "No such photos.");
  return photos.map(({ photo, state }) => button("open", [
    html("img", { src: address("photo", { photo, size: "small" }), alt: "", loading: "lazy" }),
    html("span", {}, photo),
    state !== "Draft" && html("b", { "data-state": state }, state),
  ], { "data-photo": photo, "data-key": photo, "aria-current": photo === view.place.photo }));
}

function pager({ total, start, page, photos }) {
  return [
    button("turn", "←", { "aria-label": "Earlier photos", "data-start": start - page, ...unless(start) }),
    html("small", {}, `${Math.min(start + 1, total)}–${start + photos.length} of ${total.toLocaleString("en")}`),
    button("turn", "→", { "aria-label": "Later photos", "data-start": start + page, ...unless(start + page < total) }),
  ];
}
