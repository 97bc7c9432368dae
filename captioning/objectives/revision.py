"""DUPLEX's second path in training, and its masked-word loss."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config import SearchConfig
from captioning.data.batch import CaptionBatch, Captions, shifted
from captioning.data.vocabulary import END, PAD, UNK
from captioning.nn.layers.memory import Memory, in_even_rows
from captioning.nn.model import CaptionModel
from captioning.objectives.words import word_losses
from captioning.search.decode import greedy_draft
from captioning.search.steppers import Revision
from relgraph.training.stage import Term


def masked_word_losses(
    model: CaptionModel,
    memory: Memory,
    captions: Captions,
    hidden: Tensor,
    draft: Tensor | None,
    smoothing: float = 0.0,
) -> Tensor:
    """The refinement path's loss at each token, given the primary path's ``hidden`` states.

    Its context is each image's ``draft`` or, without one, the caption itself. Feedback changes the
    primary path, which then has to be run again and trained too: the loss is both paths' mean.
    """
    if draft is not None and captions._image is not None:
        draft = draft[captions._image]
    captions, memory = in_even_rows(captions, memory)
    paths = revised_states(model, memory, captions, hidden, draft)
    losses = [word_losses(model.decoder, h, memory, captions, smoothing) for h in paths]
    return torch.stack(losses).mean(0)


def revised_states(
    model: CaptionModel,
    memory: Memory,
    captions: Captions,
    hidden: Tensor | None,
    draft: Tensor | None,
) -> list[Tensor]:
    """The second path's packed states; with feedback, the primary path's come before them."""
    decoder, refiner, packing = model.decoder, model.refiner, captions.sequences.packing
    assert refiner is not None
    if refiner.feedback and draft is not None:
        stepper, inputs = Revision(decoder, refiner, memory, draft, SearchConfig()), captions.padded
        images, most = inputs.shape[:2]
        stepper.select(torch.arange(images * most, device=inputs.device) // most)
        steps = [stepper.hidden(tokens) for tokens in shifted(inputs).unbind(-1)]
        return [packing.pack(torch.stack(path, dim=2)) for path in zip(*steps, strict=True)]
    if hidden is None:
        hidden = decoder(captions.inputs, captions.sequences, memory)
    context = captions.padded if draft is None else draft[:, None]
    if draft is None and refiner.training:
        context = jittered(captions, model.config.duplex.jitter)
    return [refiner(hidden, packing, refiner.read(context, decoder.embedding))[0]]


def jittered(captions: Captions, most: int) -> Tensor:
    """Drop up to ``most`` of each caption's last words, or add as many from around the batch."""
    words = F.pad(captions.padded.masked_fill(captions.padded == END, PAD), (0, most), value=PAD)
    lengths = (words != PAD).sum(-1, keepdim=True)
    lengths = lengths + torch.randint_like(lengths, -most, most + 1)
    extra = captions.targets[torch.randint_like(words, len(captions.targets))].clamp(min=UNK)
    beyond = torch.arange(words.size(-1), device=words.device) >= lengths
    return torch.where(words == PAD, extra, words).masked_fill(beyond, PAD)


@contextmanager
def without_dropout(*modules: nn.Module) -> Iterator[None]:
    """Evaluation mode, but for PyTorch's own RNNs: cuDNN gives them no gradient in it."""
    before = [module.training for module in modules]
    parts = (part for module in modules for part in module.modules())
    rates = {part: part.dropout for part in parts if isinstance(part, nn.RNNBase)}
    try:
        for module in modules:
            module.eval()
        for rnn in rates:
            rnn.train().dropout = 0
        yield
    finally:
        for rnn, rate in rates.items():
            rnn.dropout = rate
        for module, training in zip(modules, before, strict=True):
            module.train(training)


def measure_revision(
    model: CaptionModel, batch: CaptionBatch, search: SearchConfig
) -> dict[str, Term]:
    """The loss on references' words: of the primary path, and of the second with three contexts.

    End tokens are left out, since the length of a context gives them away.
    """
    captions, memory = in_even_rows(batch.captions, model.encode(batch.scenes))
    decoder, refiner, packing = model.decoder, model.refiner, captions.sequences.packing
    assert refiner is not None
    hidden = decoder(captions.inputs, captions.sequences, memory)
    contexts = {
        "masked_loss": captions.padded,
        "masked_loss_other_image": captions.padded.roll(1, 0),
        "masked_loss_draft": greedy_draft(decoder, memory, search)[:, None],
    }
    paths = {"primary_loss": hidden} | {
        name: refiner(hidden, packing, refiner.read(context, decoder.embedding))[0]
        for name, context in contexts.items()
    }
    words = captions.targets != END
    return {
        name: Term(word_losses(decoder, h, memory, captions)[words].sum(), words.sum(), 0)
        for name, h in paths.items()
    }
