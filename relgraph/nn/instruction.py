"""What one layer is to do, read from a sentence's words."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear

from relgraph.errors import InputError


class Instruction(nn.Module):
    r"""Attention over a sentence's words, with one learnt query.

    .. math::
        c = \sum_t a_t w_t, \quad a_t = \mathrm{softmax}_t \; u^\top \tanh(U w_t)

    Args:
        in_channels: The size of each word's vector, or -1 to take it from the first input.
        hidden_channels: The size of :math:`u`.

    Shapes:
        - input: ``words`` [graphs, words, in_channels], or [graphs, in_channels] for one vector
          each; ``mask`` [graphs, words], false for padding; by default, rows of zeros are padding
        - output: [graphs, in_channels]
    """

    def __init__(self, in_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.lin_word = Linear(in_channels, hidden_channels)  # U
        self.lin_score = Linear(hidden_channels, 1, bias=False)  # u

    def reset_parameters(self) -> None:
        self.lin_word.reset_parameters()
        self.lin_score.reset_parameters()

    def forward(self, words: Tensor, mask: Tensor | None = None) -> Tensor:
        if words.dim() < 3:
            words = words.view(-1, 1, words.size(-1))
        if mask is None:
            mask = words.ne(0).any(-1)
        elif mask.shape != words.shape[:2]:
            raise InputError(
                f"condition has the shape {list(words.shape)}, so condition_mask needs "
                f"{list(words.shape[:2])}, not {list(mask.shape)}"
            )
        scores = self.lin_score(self.lin_word(words).tanh())[..., 0]
        weights = scores.masked_fill(~mask.bool(), torch.finfo(scores.dtype).min).softmax(-1)
        return (weights[..., None] * words).sum(1)
