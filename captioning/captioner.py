"""The public way to caption photos from Python."""

from collections.abc import Iterable
from pathlib import Path

from torch_geometric.data import HeteroData

from captioning.trained import TrainedModel
from relgraph.io.photos import Photo, open_photo, photo_name


class Captioner:
    """A trained captioner. Get one from :meth:`load`.

    >>> Captioner.load().caption("photo.jpg")
    'a dog runs through the snow'
    """

    def __init__(self, _model: TrainedModel) -> None:
        self._model = _model

    @classmethod
    def load(cls, path: str | Path | None = None) -> "Captioner":
        """Load a run made by ``captioning train``; by default, the starter model."""
        return cls(TrainedModel.load(path))

    def graph(self, photo: Photo) -> HeteroData:
        """Return the scene graph that this captioner reads for a file or a Pillow image."""
        [graph] = self._model.photo_graphs([(photo_name(photo), open_photo(photo))])
        return graph

    def caption(self, photo: Photo | HeteroData) -> str:
        """Caption a file, a Pillow image, or a graph from :meth:`graph`."""
        return self.caption_many([photo])[0]

    def caption_many(self, photos: Iterable[Photo | HeteroData]) -> list[str]:
        """Caption each in turn, searching in batches."""
        if isinstance(photos, str):
            raise TypeError("caption_many takes a list of photos; for one photo, use caption")
        graphs = (
            self._model.checked(photo) if isinstance(photo, HeteroData) else self.graph(photo)
            for photo in photos
        )
        return [caption for _, caption in self._model.captions(graphs)]
