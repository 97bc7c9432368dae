"""Score a store's backbone, SigLIP, at retrieval without any training.

A store's whole-image feature is SigLIP's image embedding, so only the captions are encoded here.
They are padded to full length and not masked, as in SigLIP's own training.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, PreTrainedTokenizerFast

from captioning.commands.retrieval import recall_table
from captioning.config import CaptionSet
from captioning.data.sets import real_examples
from captioning.retrieval.recall import recalls
from relgraph import RegionStore
from relgraph.precision import choose_dtype
from relgraph.regions.pretrained import load_pretrained
from relgraph.runtime import chunks, default_device, progress


def embed_texts(backbone: str, texts: list[str]) -> Tensor:
    device = default_device()
    model = load_pretrained(AutoModel, backbone)[0].text_model
    model.to(device, choose_dtype("auto", device))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(backbone)  # needs no sentencepiece
    length, rows = model.config.max_position_embeddings, []
    for batch in progress(list(chunks(texts, 16)), "embedding", "batch"):
        tokens = tokenizer(
            batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        rows.append(model(tokens["input_ids"].to(device)).pooler_output.float().cpu())
    return torch.cat(rows)


def score(captions: str, store: str, split: str) -> None:
    recipe = RegionStore(store, edges=None).recipe
    examples = real_examples(CaptionSet(captions, store=store), [split], recipe, None)
    own = [example.image.captions for example in examples]
    images = torch.cat([example.graph()["image"].x for example in examples]).float()
    print(f"{len(images)} {split} images, {sum(map(len, own))} captions", flush=True)
    texts = embed_texts(recipe["backbone"], [text for texts in own for text in texts])
    image = torch.repeat_interleave(torch.tensor(list(map(len, own))))
    print(recall_table(recalls(F.normalize(images), F.normalize(texts), image)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captions", required=True, metavar="PATH")
    parser.add_argument("--store", required=True, metavar="STORE")
    parser.add_argument("--split", choices=["train", "val", "test"], default="test")
    score(**vars(parser.parse_args()))
