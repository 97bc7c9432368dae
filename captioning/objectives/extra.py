"""The terms that are added to either captioning loss: eq. 29's, steering's and plug-ins'."""

from dataclasses import replace

from torch import Tensor, nn

from captioning.config.model import pretrains
from captioning.config.stages import CaptionStageConfig
from captioning.data.batch import CaptionBatch
from captioning.nn.layers.memory import Trace
from captioning.nn.model import CaptionModel, Output
from captioning.objectives.regions import RegionTasks
from captioning.objectives.words import teacher_forced
from relgraph.errors import InputError
from relgraph.training.stage import Term


class ExtraTerms(nn.Module):
    """The registered losses and Region BERT's tasks that have a weight, where the model has them.

    Eq. 29 leaves out eq. 16, which here has a weight like the others.
    """

    def __init__(self, model: CaptionModel, config: CaptionStageConfig) -> None:
        super().__init__()
        self.model, self.weights = model, config.extra_losses
        self.steered, self.smoothing = config.weights.steered, config.label_smoothing
        wanted = config.weights.region_tasks and pretrains(model.config)
        self.tasks = RegionTasks(model, config.weights) if wanted else None

    def trace(self) -> Trace | None:
        """What to hand the decoder, so that ``forward`` finds what it needs in it."""
        return Trace() if any(self.model.losses[n].needs_trace for n in self.weights) else None

    def forward(self, batch: CaptionBatch, output: Output) -> dict[str, Term]:
        terms = {}
        for name, own in (("steered", batch._steered), ("texts", batch._text)):
            if own and self.steered:
                terms[name] = teacher_forced(self.model(own), self.smoothing, self.steered)
        for name, weight in self.weights.items():
            found = self.model.losses[name](self.model, batch, output)
            if found is None:
                continue
            term = Term(found, 1) if isinstance(found, Tensor) else found
            if not (isinstance(term, Term) and term.total.dim() == 0):
                raise InputError(f"the loss {name} must return one number in a tensor, or a Term")
            terms[name] = replace(term, weight=term.weight * weight)
        return terms | self.tasks(batch.scenes) if self.tasks else terms
