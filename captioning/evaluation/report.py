"""``captioning score``, and the report that it and ``eval`` print. Imports no PyTorch."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from captioning.data import tokenizer
from captioning.data.readers import read_captions
from captioning.data.readers.catalogue import CaptionedImage
from captioning.data.readers.columns import Columns
from captioning.data.readers.json_files import read_results
from captioning.evaluation.metrics import image_ciders, mean_interval, score_captions
from captioning.evaluation.official import official_scores
from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.intervals import FEW_IMAGES, warn_of_few
from relgraph.io.ids import EXACT, NO_FOLDERS, ByImage, example_with_hint

log = logging.getLogger(__name__)

# Punctuation and signs outside ASCII that both tokenizers know.
_IN_ENGLISH = str.maketrans("", "", "\u2018\u2019\u201c\u201d\u2013\u2014…£€")
HANDFUL = 30  # images; with fewer, CIDEr-D's n-gram weights are far from a large set's


TITLES = {
    "CIDEr": "CIDEr-D",
    "CIDEr_low": "  its 95% interval, from",
    "CIDEr_high": "  to",
    "ROUGE_L": "ROUGE-L",
    "distinct_1": "distinct words, %",
    "distinct_2": "distinct word pairs, %",
    "mean_length": "mean length in words",
    "bad_endings": "bad endings, %",
    "CHAIRs": "CHAIRs: captions that invent an object, %",
    "CHAIRi": "CHAIRi: objects that are invented, %",
    "object_recall": "true objects that are named, %",
    "synthetic_verbs": "verbs right (synthetic)",
    "synthetic_verbs_shuffled": "  with edge labels shuffled",
    "grounding_accuracy": "shared nouns with the right box, %",
    "grounding_F1_all": "grounding F1, all nouns",
    "grounding_F1_loc": "grounding F1, shared nouns",
    "steered_CIDEr": "steered CIDEr-D",
    "steered_CIDEr_attributes": "  with attributes too",
    "steered_CIDEr_template": "  of the plain sentence",
    "edit_name": "edit said: a common name, %",
    "edit_unseen_name": "edit said: a name unseen with photos, %",
    "edit_verb": "edit said: a verb, %",
    "edit_attribute": "edit said: an attribute, %",
    "about": "about an object: it is named, %",
    "edit_old_word_stays": "the old word stays, %",
    "edit_swap": "subject and object swapped, %",
    "edit_about": "a renamed box wins: about it, %",
    "edit_free": "  in a free caption",
    "edited_faithful": "edited graphs: the caption is faithful, %",
    "edited_plain": "  it is the plain sentence, %",
} | {f"Bleu_{n}": f"BLEU-{n}" for n in range(1, 5)}
TITLES |= {f"{key}_unforced": "  at the model's first try" for key in TITLES}


class Report(dict[str, float | None]):
    """Scores by name. A metric that could not be computed is ``None``, and ``missing`` says why."""

    title = ""
    missing: Mapping[str, str] = {}

    def table(self) -> str:
        """Lay the scores out for a terminal, as percentages. One without a title goes by name."""
        width = max(len(TITLES.get(name, name)) for name in self)
        rows = (f"{TITLES.get(name, name):{width}}  {self._cell(name)}" for name in self)
        return "\n".join([self.title, *rows])

    def _cell(self, name: str) -> str:
        if (value := self[name]) is None:
            return f"missing: {self.missing[name]}"
        return f"{value if name == 'mean_length' else 100 * value:6.1f}"


def score(
    results: str | Path | Mapping[str, str] | Mapping[int, str],
    references: str | Path,
    *,
    official: bool = False,
    skip_corrupt: bool = False,
    columns: Columns = None,
) -> Report:
    """Score captions, and return the dict that ``captioning score --json`` prints.

    Args:
        results: A COCO results file, or a caption for each image's id or file name.
        references: A caption file.
        official: Run pycocoevalcap, with METEOR and SPICE. It needs Java.
        skip_corrupt: Warn of each corrupt row of the references, and go on without it.
        columns: Which columns hold the ``image``, ``id``, ``caption`` or ``split``, where their
            names leave a doubt: ``{"caption": "german"}``.
    """
    if not isinstance(results, Mapping):
        captions = read_results(as_path(results))
    else:
        captions, results = {str(key): text for key, text in results.items()}, "the results"
        if not (captions and all(isinstance(text, str) for text in captions.values())):
            raise InputError("the results must give one caption, as text, for at least one image")
    images = read_captions(references := as_path(references), skip_corrupt, columns)
    known = _matched(captions, images)
    if strangers := [image_id for image_id in captions if image_id not in known]:
        example = example_with_hint(
            strangers, dict.fromkeys(n for i in images for n in (i.image_id, i.file_name))
        )
        raise InputError(
            f"{results}: {len(strangers)} of its {len(captions)} images, such as {example}, "
            f"have no captions in {references}"
        )
    if len({known[image_id].image_id for image_id in captions}) < len(captions):
        raise InputError(f"{results}: has an image twice, by id and by file name")
    texts = [known[image_id].captions for image_id in captions]
    return report_captions(f"{len(captions)} images", list(captions.values()), texts, official)


def _matched(keys: Collection[str], images: Sequence[CaptionedImage]) -> dict[str, CaptionedImage]:
    """Match results with images: ``captioning caption`` names them by file, and COCO by id.

    A number may be one image's id and another's name, so numbers go wholly by one or the other.
    """
    ids = ByImage((image.image_id, image) for image in images)
    files = ByImage((image.file_name, image) for image in images)
    exact = {
        key: image
        for key in keys
        if (image := ids.get(key, EXACT) or files.get(key, EXACT) or files.only(key, NO_FOLDERS))
    }
    if len(exact) == len(keys):
        return exact
    by_id, by_file = (known.of_photos(dict.fromkeys(keys), nested=True) for known in (ids, files))
    names = {key: image for key, image in by_file.items() if not key.isdecimal()}
    return max(names | exact, by_id, by_file, key=len)


def report_captions(
    title: str,
    captions: Sequence[str],
    references: Sequence[Sequence[str]],
    official: bool = False,
    further: Mapping[str, float] | None = None,
) -> Report:
    """Score captions, and add the ``further`` scores. Few images also get CIDEr-D's interval."""
    report = Report(score_captions(captions, references))
    report.title = title
    if official:
        _warn_of_other_tokens([*captions, *(text for texts in references for text in texts)])
        scores, report.missing = official_scores(captions, references)
        report.update(scores)
    if len(captions) < FEW_IMAGES:
        report.update(warned_interval(image_ciders(captions, references)))
    report.update(further or {})
    for metric, reason in report.missing.items():
        log.warning("%s is missing: %s", metric, reason)
        report[metric] = None
    return report


def warned_interval(ciders: Sequence[float]) -> dict[str, float]:
    """Warn that so few images give an unreliable CIDEr-D, and return its interval's ends."""
    if len(ciders) == 1:
        log.warning("CIDEr-D is always 0 for one image alone")
        return {}
    low, high = mean_interval(ciders)
    remark = "From a handful, even that is too narrow, and not comparable with a larger set's score"
    warn_of_few(len(ciders), "CIDEr-D", low, high, remark if len(ciders) < HANDFUL else "")
    return {"CIDEr_low": low, "CIDEr_high": high}


def _warn_of_other_tokens(texts: Sequence[str]) -> None:
    """Java lacks the step that adapts other scripts to the English tokenizer."""
    plain = ((text, text.translate(_IN_ENGLISH)) for text in texts)
    if other := [text for text, rest in plain if tokenizer.prepare(rest).split() != rest.split()]:
        log.warning(
            "--official uses Java's English tokenizer, which splits %d of %d captions differently "
            "from training, such as %.60r; score other languages without it",
            *(len(other), len(texts), other[0]),
        )
