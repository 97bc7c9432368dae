"""The terms of use that graphs take over from the models that made them, and models from graphs."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from relgraph.files import expecting, read_json
from relgraph.recipe import OWL_VIT, Recipe
from relgraph.runs import migrate

OBJECT_MODELS = Path(__file__).parents[1] / "starter_objects"


def joined_terms(*lists: Iterable[str]) -> list[str]:
    """Each term once, in the order met."""
    return list(dict.fromkeys(filter(None, chain(*lists))))


def run_terms(run: Path) -> list[str]:
    """The terms that a run has recorded. Shipped models and exports have all of theirs."""
    with expecting(file := run / "terms.json", "a run's record"):
        if not file.exists():
            return migrate.terms_of_run(run)
        return list(map(str, read_json(file)["terms"]))


def region_terms(recipe: Recipe) -> list[str]:
    """The terms of the starter object models, if they found these boxes or gave attributes."""
    settings = recipe.settings.get("classes") if recipe.imported else recipe.settings
    if not isinstance(settings, dict):
        return []
    corrected = settings.get("detector") == OWL_VIT
    return run_terms(OBJECT_MODELS) if corrected or settings.get("attributes") else []


def edge_terms(recorded: Sequence[str] | None, predicates: Sequence[str]) -> list[str]:
    """The ``recorded`` terms or, without a record, those of the shipped model with this list."""
    return migrate.terms_of_predicates(predicates) if recorded is None else list(map(str, recorded))
