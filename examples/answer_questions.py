"""Answer questions about photos, with a Gated GCN that each question instructs.

    relgraph extract photos/ --out store && relgraph label store
    python examples/answer_questions.py store questions/ --out runs/questions

The folder has questions_train.json, questions_val.json and questions_test.json. Each is a list of
rows with a file_name, a question and ten answers, as in VQA. A row needs its photo in the store.
"""

import argparse
import json
import logging
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.utils import scatter, softmax

import relgraph
from relgraph.nn import GatedGCN
from relgraph.training import Stage, StageConfig, Term, fit

WIDTH, ANSWERS = 192, 500
Inputs = tuple[Batch, Tensor, Tensor, Tensor, Tensor]  # graphs, embed_text's three, and credit


class Answerer(nn.Module):
    def __init__(self, channels: int, predicates: int, answers: int, sees: str) -> None:
        super().__init__()
        self.sees = sees
        self.word = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, WIDTH))
        self.sentence = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, WIDTH))
        self.reader = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.region = nn.Sequential(nn.Dropout(0.2), nn.Linear(channels + 6, WIDTH))
        self.photo = nn.Sequential(nn.Dropout(0.2), nn.Linear(channels, WIDTH))
        self.gcn = GatedGCN(WIDTH, WIDTH, predicates, condition_dim=WIDTH, instructions=True)
        self.attention = nn.Linear(WIDTH, 1)
        self.head = nn.Sequential(
            nn.Linear(WIDTH, 512), nn.GELU(), nn.Dropout(0.3), nn.Linear(512, answers)
        )

    def answer(self, graphs: Batch, sentences: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        words = self.reader((self.word(words) * mask[..., None]).mT).mT.relu() * mask[..., None]
        question = words.amax(1) + self.sentence(sentences)
        if self.sees == "question":
            return self.head(question)
        box, edges = graphs["box"], graphs[relgraph.EDGE]
        keep = (edges.direction == 2) | (self.sees == "graph")  # 2: self-loops
        links = edges.edge_index[:, keep], edges.predicate[keep], edges.direction[keep]
        x = self.region(torch.cat([box.x, box.pos], -1)) * question[box.batch]
        x = self.gcn(x, *links, condition=words, condition_mask=mask, batch=box.batch)
        weights = softmax(self.attention(x), box.batch, num_nodes=len(question))
        pooled = scatter(weights * x, box.batch, dim_size=len(question))
        return self.head(question + pooled + question * self.photo(graphs["image"].x))

    def forward(self, batch: Inputs) -> dict[str, Term]:
        logits, credit = self.answer(*batch[:4]), batch[4]
        loss = F.cross_entropy(logits, F.normalize(credit, p=1), reduction="sum")
        earned = credit.gather(1, logits.argmax(1, keepdim=True)).sum()
        return {"answer": Term(loss, len(credit)), "accuracy": Term(earned, len(credit), weight=0)}


def main(options: argparse.Namespace) -> None:
    store = relgraph.RegionStore(options.store, dtype=torch.float32)
    stored, rows = set(store.ids), {}
    for split in ("train", "val", "test"):
        listed = json.loads((options.questions / f"questions_{split}.json").read_text("utf-8"))
        rows[split] = [row for row in listed if row["file_name"] in stored]
        print(f"{split}: {len(rows[split])} of {len(listed)} questions have a stored photo")
        relgraph.embed_text([row["question"] for row in rows[split]])  # once, into the cache
    common = Counter(answer for row in rows["train"] for answer in row["answers"])
    answers = {answer: n for n, (answer, _) in enumerate(common.most_common(ANSWERS))}

    def load(split: str, numbers: list[int]) -> Inputs:
        chosen, credit = [rows[split][n] for n in numbers], torch.zeros(len(numbers), len(answers))
        for n, row in enumerate(chosen):  # an answer is right if three people gave it
            for answer in set(row["answers"]) & answers.keys():
                credit[n, answers[answer]] = min(row["answers"].count(answer) / 3, 1)
        graphs = Batch.from_data_list([store[row["file_name"]] for row in chosen])
        text = relgraph.embed_text([row["question"] for row in chosen])
        return relgraph.AddDirections()(graphs), *text, credit

    torch.manual_seed(options.seed)
    sizes = store[0]["box"].x.size(1), len(store[0].names.predicates), len(answers)
    model = Answerer(*sizes, options.sees)
    config = StageConfig(epochs=options.epochs, batch_size=64, lr=1e-3, weight_decay=0.1)
    stage = Stage(
        *("xe", config, model, model, len(rows["train"]), partial(load, "train")),
        val_images=len(rows["val"]),
        load_val_batch=partial(load, "val"),
        monitor="accuracy",
    )
    fit([stage], options.out, options.seed)
    *inputs, credit = load("test", list(range(len(rows["test"]))))
    best = model.cpu().answer(*inputs).argmax(1)
    earned = credit.gather(1, best[:, None])[:, 0]
    for row, number, share in zip(rows["test"], best.tolist(), earned.tolist(), strict=True):
        row |= {"answer": list(answers)[number], "accuracy": share}
    (options.out / "answers.json").write_text(json.dumps(rows["test"], indent=1), "utf-8")
    print(f"test accuracy: {100 * earned.mean():.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the folder to train into")
    parser.add_argument("--sees", choices=["graph", "boxes", "question"], default="graph")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(parser.parse_args())
