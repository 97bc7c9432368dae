// The Learn button: its progress, its result, and taking up the new drafts.

let learning = { round: data.round, doing: null }; // as the server last told it
let draftedIn = data.round; // the round whose model made this tab's drafts
let resultShown = false;

async function startLearning() {
  await Promise.all([...sheets.values()].map(({ saved }) => saved));
  if ([...sheets.values()].some(isPending)) throw new Error("Some changes are not saved, so they cannot be learnt from yet.");
  learning = await ask("POST", "learning");
  view.notice = null;
  resultShown = true;
}

/** Ask how the learning goes, also if another tab began it. */
async function followLearning() {
  const before = learning;
  learning = await ask("GET", "learning").catch(({ message }) => (before.doing ? { ...before, doing: null, error: message } : before));
  if (learning.doing) resultShown = true;
  if (learning.round !== draftedIn && !clicking && !drag && !isTyping()) takeNewDrafts();
  if (!same(learning, before)) render();
}

/** Forget the drafts that the user has not touched. */
function takeNewDrafts() {
  draftedIn = learning.round;
  if (learning.words) offerWords(learning.words);
  const untouched = [...sheets.values()].filter((sheet) => !sheet.version && !sheet.past.length && !isPending(sheet));
  for (const { photo } of untouched) sheets.delete(photo);
  if (!view.sheet || untouched.includes(view.sheet)) openPhoto((last) => last.photo);
}

/** Fill the lists from which the fields complete a word. */
function offerWords(lists) {
  for (const [kind, words] of Object.entries(lists)) {
    byId(kind)?.remove();
    document.body.append(html("datalist", { id: kind }, words.map((value) => html("option", { value }))));
  }
}

function learnControls() {
  const { doing, done, total } = learning;
  return html("span", { class: "tools", id: "learning" },
    button("learn", "Learn", { title: "Learn from the reviewed photos, and draft the others anew", ...unless(!doing) }),
    doing && html("progress", { "aria-label": "Learning", value: total ? done : null, max: total }),
    html("small", { role: "status" }, doing && `${doing}…`));
}

function learnedNotice() {
  const { report, error, doing, first } = learning;
  if (!resultShown || !(report || error)) return null;
  const close = button("closeResult", "Dismiss");
  if (error) return html("p", { class: "tools" }, html("span", {}, `Learning stopped: ${error}`), close);
  const change = ({ before, after }) => (before === null ? percent(after) : `${percent(before)} and is ${percent(after)}`);
  const needy = report.need_examples, shown = needy.slice(0, 8).join(", ") + (needy.length > 8 ? ` and ${needy.length - 8} more` : "");
  const text = [
    `Learnt from ${report.photos} photos.`,
    report.everyday ? "Drafts keep everyday things." : "Drafts have your names only.",
    `On held-out photos, the boxes' AP was ${change(report.mean_ap)}`
      + (report.recall.after === null ? "." : `; the triplets' recall was ${change(report.recall)}.`),
    needy.length ? `Mark more of: ${shown}.` : "",
  ];
  return html("p", { class: "tools", id: "learnt" }, html("span", {}, text.join(" ")),
    !doing && first && button("openDoubtful", "Open the most doubtful photo"), close);
}
