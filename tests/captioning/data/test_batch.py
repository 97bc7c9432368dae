import torch

from captioning.data.batch import collate_scenes
from captioning.data.vocabulary import END
from relgraph import AddDirections


def tensors(batch):
    found = []
    batch._map(lambda tensor: found.append(tensor) or tensor)
    return found


def test_a_shared_batch_is_the_same_batch_in_one_block(random_graph, collate):
    for edges in (0, 2):
        graphs = [random_graph(3, edges), random_graph(0, 0)]
        batch = collate(graphs, [[[4, 5, END], [6, END]], [[7, END]]])
        shared = tensors(batch.share_memory())
        torch.testing.assert_close(shared, tensors(batch), rtol=0, atol=0)
        assert all(tensor.is_shared() for tensor in shared)
        assert len({tensor.untyped_storage().data_ptr() for tensor in shared}) == 1


def test_graphs_that_have_their_backward_edges_give_the_same_batch(random_graph):
    graphs = [random_graph(3, 2), random_graph(4, 5)]
    directed = [AddDirections()(graph.clone()) for graph in graphs]
    ours, theirs = (collate_scenes(own, cells=True).edges() for own in (graphs, directed))
    torch.testing.assert_close(ours, theirs)
