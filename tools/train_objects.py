"""Train the starter's box corrector, namer and attribute model, and embed the default names.

    python tools/train_objects.py --data data --photos coco_large --cache cache

It writes to ``relgraph/starter_objects``, whose README has the method and the data's layout.
"""

import argparse
from pathlib import Path

import torch
from starters.attributes import count, described, train_attributes
from starters.candidates import CandidateReader, train_corrector
from starters.namer import NamerLoss, train_namer
from starters.photos import add_data_flags, read_photos
from torch import nn

from relgraph.language.names import default_names
from relgraph.regions.attributes import ATTRIBUTE_WEIGHTS, AttributeModel
from relgraph.regions.box_corrector import CORRECTOR_WEIGHTS
from relgraph.regions.config import OWL_VIT, SIGLIP
from relgraph.regions.naming import NAMER_WEIGHTS, Namer
from relgraph.regions.non_photos import save_prompt_vectors
from relgraph.regions.words import STARTER, file_name, name_vectors, save_vectors
from relgraph.runs.tensors import save_tensors


def ship(model: nn.Module, path: Path) -> None:
    save_tensors(path, {key: value.half() for key, value in model.state_dict().items()})


def main(options: argparse.Namespace) -> None:
    names = default_names().names
    for encoder in (OWL_VIT, SIGLIP):
        vectors = dict(zip(names, name_vectors(encoder, names), strict=True))
        save_vectors(STARTER / file_name(encoder), vectors)
    save_prompt_vectors()
    torch.manual_seed(0)
    train, val = (read_photos(options, split) for split in ("train", "val"))
    print(f"{len(train)} training and {len(val)} validation photos")
    if not options.keep_corrector:
        ship(train_corrector(train, val), CORRECTOR_WEIGHTS)

    namer, describer, reader = Namer(), AttributeModel(), CandidateReader(options.cache)
    namer.log_frequency[:], describer.said[:] = count(sorted(options.data.glob("text/*.txt")))
    data = [NamerLoss(namer, photos, reader) for photos in (train, val)]
    train_namer(data[0], data[1], options.epochs)
    ship(namer, NAMER_WEIGHTS)
    train_attributes(describer, *map(described, data))
    ship(describer, ATTRIBUTE_WEIGHTS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--epochs", type=int, default=4, help="of the namer")
    parser.add_argument(
        "--keep-corrector", action="store_true", help="and so the features pooled from its boxes"
    )
    main(parser.parse_args())
