"""``captioning score``, which needs no PyTorch."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from captioning.data import scripts
from captioning.data.readers import read_captions, read_results
from captioning.metrics.official import official_scores
from captioning.metrics.scores import score_captions
from relgraph.cli.console import print_json
from relgraph.errors import InputError
from relgraph.io.ids import EXACT, NO_FOLDERS, ByImage

log = logging.getLogger(__name__)

# Punctuation and signs outside ASCII that both tokenizers know.
_IN_ENGLISH = str.maketrans("", "", "\u2018\u2019\u201c\u201d\u2013\u2014…£€")
TITLES = {
    "CIDEr": "CIDEr-D",
    "ROUGE_L": "ROUGE-L",
    "distinct_1": "distinct words, %",
    "distinct_2": "distinct word pairs, %",
    "mean_length": "mean length in words",
    "bad_endings": "bad endings, %",
    "synthetic_verbs": "verbs right (synthetic)",
    "synthetic_verbs_shuffled": "  with edge labels shuffled",
    "grounding_accuracy": "shared nouns with the right box, %",
    "grounding_F1_all": "grounding F1, all nouns",
    "grounding_F1_loc": "grounding F1, shared nouns",
    "steered_CIDEr": "steered CIDEr-D",
    "steered_CIDEr_attributes": "  with attributes too",
    "steered_CIDEr_template": "  of a template",
    "edit_name": "edit said: a common name, %",
    "edit_unseen_name": "edit said: a name unseen with photos, %",
    "edit_verb": "edit said: a verb, %",
    "edit_attribute": "edit said: an attribute, %",
    "about": "about an object: it is named, %",
    "edit_old_word_stays": "the old word stays, %",
    "edit_swap": "subject and object swapped, %",
    "edit_about": "a renamed box wins: about it, %",
    "edit_free": "  in a free caption",
} | {f"Bleu_{n}": f"BLEU-{n}" for n in range(1, 5)}
TITLES |= {f"{key}_unforced": "  before words are required" for key in TITLES}


def run_score(
    results: Path, references: Path, skip_corrupt: bool, official: bool, as_json: bool
) -> None:
    captions, images = read_results(results), read_captions(references, skip_corrupt)
    # `captioning caption` names images by file, and COCO's own results by id.
    ids = ByImage((image.image_id, image) for image in images)
    files = ByImage((image.file_name, image) for image in images)
    known = {
        key: image
        for key in captions
        if (image := ids.get(key, EXACT) or files.get(key, EXACT) or files.only(key, NO_FOLDERS))
    }
    if strangers := [image_id for image_id in captions if image_id not in known]:
        raise InputError(
            f"{results}: {len(strangers)} of its {len(captions)} images, such as {strangers[0]}, "
            f"have no captions in {references}"
        )
    if len({known[image_id].image_id for image_id in captions}) < len(captions):
        raise InputError(f"{results}: has an image twice, by id and by file name")
    texts = [known[image_id].captions for image_id in captions]
    report(f"{len(captions)} images", list(captions.values()), texts, {}, official, as_json)


def _warn_of_other_tokens(texts: Sequence[str]) -> None:
    """Java lacks the step that adapts other scripts to the English tokenizer."""
    plain = ((text, text.translate(_IN_ENGLISH)) for text in texts)
    if other := [text for text, rest in plain if scripts.prepare(rest).split() != rest.split()]:
        log.warning(
            "--official uses Java's English tokenizer, which splits %d of %d captions differently "
            "from training, such as %.60r; score other languages without it",
            *(len(other), len(texts), other[0]),
        )


def report(
    title: str,
    captions: Sequence[str],
    references: Sequence[Sequence[str]],
    extra: Mapping[str, float],
    official: bool,
    as_json: bool,
) -> None:
    """Score and print. In JSON a missing metric is null, and the reason goes to stderr."""
    if official:
        _warn_of_other_tokens([*captions, *(text for texts in references for text in texts)])
    scores, missing = (
        official_scores(captions, references)
        if official
        else (score_captions(captions, references), {})
    )
    scores |= extra
    if len(captions) == 1:
        log.warning("CIDEr-D is always 0 for one image alone")
    if as_json:
        for metric, reason in missing.items():
            log.warning("%s is missing: %s", metric, reason)
        print_json(scores | dict.fromkeys(missing))
        return
    rows = {
        key: f"{score if key == 'mean_length' else 100 * score:6.1f}"
        for key, score in scores.items()
    }
    rows |= {key: f"missing: {reason}" for key, reason in missing.items()}
    width = max(len(TITLES.get(key, key)) for key in rows)
    print(
        title, *(f"{TITLES.get(key, key):{width}}  {text}" for key, text in rows.items()), sep="\n"
    )
