"""CHAIR (Rohrbach et al., 2018): how often captions name an object that the photo lacks."""

from collections import Counter
from collections.abc import Sequence

from captioning.data.sets import Example


def chair_counts(example: Example, caption: str) -> Counter[str]:
    """Count a caption's objects and its invented ones, and the true classes and those it names."""
    if not (true := example.objects):
        return Counter()
    photo, mentioned = example.image.file_name, true.mentioned(caption)
    present, boxed = true.present(photo, example.image.captions), true.of_photo[photo]
    invented = sum(map(present.isdisjoint, mentioned))
    return Counter(
        captions=1,
        inventing=int(invented > 0),
        mentioned=len(mentioned),
        invented=invented,
        boxed=len(boxed),
        recalled=len(boxed & set[str]().union(*mentioned)),
    )


def chair_scores(examples: Sequence[Example], captions: Sequence[str]) -> dict[str, float]:
    """Score the images that have true boxes. Silence would win CHAIR, so recall is beside it."""
    total = sum(map(chair_counts, examples, captions), Counter[str]())
    if not total["captions"]:
        return {}
    return {
        "CHAIRs": total["inventing"] / total["captions"],
        "CHAIRi": total["invented"] / max(total["mentioned"], 1),
        "object_recall": total["recalled"] / max(total["boxed"], 1),
    }
