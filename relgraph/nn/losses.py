"""The two graph losses of VisRelNet. Give them forward edges only."""

import torch
import torch.nn.functional as F
from torch import Tensor


def laplacian_loss(x: Tensor, edge_index: Tensor) -> Tensor:
    """The mean squared distance between the ends of an edge (eq. 9); 0 without edges.

    Args:
        x: Node features, ``[N, d]``.
        edge_index: Forward edges, ``[2, E]``.
    """
    return (x[edge_index[0]] - x[edge_index[1]]).square().sum() / max(edge_index.size(1), 1)


def edge_contrastive_loss(
    x: Tensor, edge_index: Tensor, *, temperature: float = 0.1, num_negatives: int = 16
) -> Tensor:
    """InfoNCE that draws an edge's object to its subject, and pushes others away (eq. 10).

    We take the mean over edges where the paper has a sum, so that the loss's weight does not depend
    on the batch size. A subject's negatives are drawn without replacement from all nodes of the
    batch that are neither itself nor its neighbours, in either direction. No edges give 0.

    Args:
        x: Node features, ``[N, d]``.
        edge_index: Forward edges, ``[2, E]``.
        temperature: Divides the cosine similarities.
        num_negatives: Negatives for each subject, or as many as there are.
    """
    subject, obj = edge_index
    related = torch.eye(len(x), dtype=torch.bool, device=x.device)
    related[subject, obj] = True
    related = related | related.t()
    lots = torch.rand(related.shape, device=x.device).masked_fill(related, -1)
    lots, drawn = lots.topk(min(num_negatives, len(x)))  # [N, negatives]

    unit = F.normalize(x, dim=-1)
    similarity = unit @ unit.t() / temperature
    negative = similarity.gather(1, drawn).masked_fill(lots < 0, -torch.inf)
    logits = torch.cat([similarity[subject, obj, None], negative[subject]], dim=-1)
    return -logits.log_softmax(-1)[:, 0].sum() / max(len(subject), 1)
