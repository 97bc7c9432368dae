import gc
import json
import os
import random
import shutil
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image, ImageDraw

import captioning.cli
import relgraph.cli
from relgraph.digests import content_hash, short_digest
from relgraph.graph import make_graph, set_edges
from relgraph.regions import words
from relgraph.regions.config import DETR, OWL_VIT, SIGLIP
from relgraph.relations import predicates
from relgraph.relations.model import STARTER
from relgraph.runs import migrate
from relgraph.runs.terms import run_terms
from relgraph.training.curves import Curves

DATA = Path(__file__).parents[2] / "shared" / "data"
EMBED_PREDICATES = predicates._embedded

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")


def pytest_configure(config):
    # Collecting garbage among PyTorch's objects, and faulting freed memory in again, are slow.
    gc.set_threshold(100_000)
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", "1000000000")
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "1000000000")
    os.fsync = lambda _: None  # it guards against a power cut, and takes a fifth of a tiny training
    if not config.option.markexpr.startswith("cuda"):  # the others feed models rows on the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.cuda.is_available = lambda: False  # in case an import has counted the GPUs already
    if hasattr(config, "workerinput"):  # under `-n`, workers and their subprocesses share the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not DATA.is_dir():
        pytest.skip("the public data in ../shared/data is absent")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def draw_curves():
    """Drawing takes longer than most trainings here, so a test that wants it puts it back."""
    draw = Curves.draw
    with patch.object(Curves, "draw"):
        yield draw


@pytest.fixture(scope="session", autouse=True)
def made_up_vectors(tmp_path_factory):
    """Words outside the default lists get a random vector, so that nothing is downloaded."""
    embed = words.embed_texts

    def made_up(model, texts, revision=None):
        if model != OWL_VIT:
            return embed(model, texts, revision)
        seeds = (torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in texts)
        return torch.stack([torch.randn(512, generator=seed) for seed in seeds])

    def made_up_predicates(texts):
        for text in texts:
            seed = torch.Generator().manual_seed(zlib.crc32(text.encode()))
            yield text, torch.randn(768, generator=seed)

    cache = tmp_path_factory.mktemp("cache")
    with (
        patch.object(predicates, "_embedded", made_up_predicates),
        patch.object(words, "embed_texts", made_up),
        patch.object(words, "cache_folder", lambda: cache),
    ):
        yield embed


@pytest.fixture
def real_vectors(made_up_vectors, monkeypatch, tmp_path):
    monkeypatch.setattr(words, "embed_texts", made_up_vectors)
    monkeypatch.setattr(predicates, "_embedded", EMBED_PREDICATES)
    monkeypatch.setattr(words, "cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="session")
def hub():
    from huggingface_hub import hf_hub_download

    try:
        for name in (DETR, OWL_VIT, SIGLIP):
            hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"the default models cannot be downloaded: {type(error).__name__}")


@pytest.fixture
def data():
    return DATA


@pytest.fixture(scope="session")
def cases():
    """Small files in layouts that people in the field use."""
    return Path(__file__).parent / "fixtures" / "cases"


@pytest.fixture
def cli(capsys):
    """Run a command, check its exit status, and return what it printed."""

    def run(program, *arguments, status=0):
        capsys.readouterr()
        main = {"relgraph": relgraph.cli.main, "captioning": captioning.cli.main}[program]
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture
def random_graph():
    def make(boxes, edges=0, cells=0, channels=8, image_id="image"):
        corner, size = 50 * torch.rand(2, boxes + cells, 2)
        xyxy = torch.cat([corner, corner + size + 1], dim=-1)
        graph = make_graph(
            image_id,
            (120, 101),
            xyxy[:boxes],
            torch.randint(3, (boxes,)),
            ("person", "horse", "dog"),
            score=torch.rand(boxes),
            cells=xyxy[boxes:],
            features=torch.randn(1 + boxes + cells, channels).half(),
        )
        pairs = (~torch.eye(boxes, dtype=torch.bool)).nonzero()
        pairs = pairs[torch.randperm(len(pairs))[:edges]].t()
        names = ("on", "riding", "near", "under")
        return set_edges(graph, pairs, torch.randint(4, (edges,)), names, torch.rand(edges))

    return make


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Folders with an untrained detector and two untrained backbones, so nothing is downloaded."""
    import transformers as hf

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("models")
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"image_size": 32, "patch_size": 8}
    square = {"height": 32, "width": 32}
    resnet = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    detr = hf.DetrConfig(
        backbone_config=resnet,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_queries=12,
        init_std=0.2,
        id2label={0: "person", 1: "horse", 2: "gizmo"},
    )
    parts = {
        "detector": (hf.DetrForObjectDetection(detr), hf.DetrImageProcessor()),
        "siglip": (
            hf.SiglipVisionModel(hf.SiglipVisionConfig(intermediate_size=16, **small)),
            hf.SiglipImageProcessor(size=square),
        ),
        "dino": (hf.Dinov2Model(hf.Dinov2Config(**small)), hf.BitImageProcessor(crop_size=square)),
    }
    parts["detector"][0].model.query_position_embeddings.weight.data.normal_(std=3)
    for name, pair in parts.items():
        for part in pair:
            part.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="session")
def tiny_owls(tmp_path_factory):
    """Folders with an untrained OWL-ViT and OWLv2, whose tokenizer knows single letters."""
    import transformers as hf

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("owls")
    letters = [letter + end for end in ("", "</w>") for letter in "abcdefghijklmnopqrstuvwxyz"]
    tokens = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({t: n for n, t in enumerate(tokens)}, [], pad_token="!")
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2}
    text = small | {"vocab_size": len(tokens), "max_position_embeddings": 24}
    sizes = {"text_config": text, "vision_config": small | {"image_size": 32, "patch_size": 8}}
    for name in ("OwlViT", "Owlv2"):
        config = getattr(hf, f"{name}Config")(**sizes, projection_dim=16)
        model = getattr(hf, f"{name}ForObjectDetection")(config)
        for weight in (*model.box_head.parameters(), *model.class_head.parameters()):
            weight.data.normal_(std=0.2)
        processor = getattr(hf, f"{name}ImageProcessor")(size={"height": 32, "width": 32})
        for part in (model, processor, tokenizer):
            part.save_pretrained(folder / name.lower())
    return folder


@pytest.fixture(scope="session")
def detector_flags(tiny_models):
    detector = str(tiny_models / "detector")
    return ["--regions.detector", detector, "--regions.size", "32", "--regions.min_score", "0"]


@pytest.fixture(scope="session")
def region_flags(tiny_models, detector_flags):
    return [*detector_flags, "--regions.backbone", str(tiny_models / "siglip")]


@pytest.fixture(scope="session")
def write_photos():
    def write(folder, count):
        """Noisy photos that are red, green and blue in turn."""
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = np.random.default_rng(number).integers(90, size=(30, 40 + number, 3))
            pixels[..., number % 3] += 160
            Image.fromarray(pixels.astype("uint8")).save(folder / f"{number:02d}.png")
        return folder

    return write


@pytest.fixture(scope="session")
def write_parts():
    def write(folder, seeds):
        """Draw a made-up subject, and return each photo's graph as a person would write it.

        Each photo has two blue rings and two red bars. One ring is just above a bar, and "crowns"
        it; the other is just below its bar.
        """
        folder.mkdir(parents=True, exist_ok=True)
        graphs = []
        for seed in seeds:
            rng, boxes = random.Random(seed), []
            pixels = np.random.default_rng(seed).integers(170, 200, size=(512, 512, 3))
            pen = ImageDraw.Draw(photo := Image.fromarray(pixels.astype("uint8")))
            for left, step in zip(rng.sample([20, 280], 2), (-95, 65), strict=True):
                x, y = left + rng.randint(0, 60), rng.randint(130, 330)
                ring, bar = [x + 30, y + step, x + 120, y + step + 90], [x, y, x + 150, y + 60]
                pen.ellipse(ring, outline=(20, 40, 200), width=18)
                pen.rectangle(bar, fill=(200, 30, 30))
                boxes += [{"label": "O-Ring", "xyxy": ring}, {"label": "dax", "xyxy": bar}]
            photo.save(folder / (name := f"{seed:02d}.png"))
            relations = [{"subject": 0, "predicate": "crowns", "object": 1}]
            size = {"width": 512, "height": 512}
            graphs.append({"image_id": name, **size, "boxes": boxes, "relations": relations})
        return graphs

    return write


@pytest.fixture(scope="session")
def relation_file(tmp_path_factory):
    """A person rides a horse that is below them and leads one beside them: only geometry tells."""
    rng = random.Random(0)
    content = {
        "images": [{"id": number} for number in range(120)],
        "categories": [{"id": 1, "name": "Person"}, {"id": 7, "name": "horse"}],
        "rel_categories": [{"id": 1, "name": "riding"}, {"id": 2, "name": "leading"}],
        "annotations": [],
        "rel_annotations": [],
    }
    for number in range(120):
        x, y, leading = rng.uniform(0, 50), rng.uniform(0, 50), rng.random() < 0.5
        horse = [x + 30, y, 40, 40] if leading else [x - 10, y + 25, 40, 40]
        for offset, category, box in ((0, 1, [x, y, 20, 40]), (1, 7, horse)):
            row = {"id": 2 * number + offset, "image_id": number}
            content["annotations"].append(row | {"category_id": category, "bbox": box})
        ends = {"subject_id": 2 * number, "object_id": 2 * number + 1}
        content["rel_annotations"].append({"image_id": number, "predicate_id": 1 + leading} | ends)
    path = tmp_path_factory.mktemp("relations") / "horses.json"
    path.write_text(json.dumps(content))
    return path


@pytest.fixture(scope="session")
def relation_run(tmp_path_factory, relation_file):
    run = tmp_path_factory.mktemp("runs") / "horses"
    arguments = ["train", "--config", "motifs", "--relations", relation_file, "--out", run]
    small = ["--model.width", 32, "--xe.epochs", 8, "--xe.batch_size", 8, "--xe.lr", 0.01]
    assert relgraph.cli.main(list(map(str, arguments + small))) == 0
    return run


@pytest.fixture(scope="session")
def table_run(tmp_path_factory, relation_file):
    """A relation model with a table of two COCO classes. It needs no backbone or text encoder."""
    run = tmp_path_factory.mktemp("runs") / "table"
    settings = {"model.class_table": True, "model.width": 8, "predict.threshold": 0.05}
    settings |= {"xe.epochs": 1}
    relgraph.train_relations("motifs", run, relations=relation_file, settings=settings)
    return run


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Cuts the hub off, and returns a function that puts a folder in an empty cache as its main."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def put(folder, name, revision="c" * 40):
        home = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (home / "refs").mkdir(parents=True, exist_ok=True)
        (home / "refs" / "main").write_text(revision)
        (home / "blobs").mkdir(exist_ok=True)

        def link(source, target):  # as the real cache does
            blob = home / "blobs" / f"{zlib.crc32(os.fsencode(target)):x}"
            Path(target).symlink_to(shutil.copyfile(source, blob))

        return shutil.copytree(folder, home / "snapshots" / revision, copy_function=link)

    return put


@pytest.fixture
def starter_as_if_released(monkeypatch):
    """Have the starter known by its digests, as those are that shipped before terms were kept."""
    predicates = json.loads((STARTER / "labels.json").read_text())["predicates"]
    digests = short_digest(predicates), content_hash(STARTER / "weights.safetensors")
    known = migrate._RelationModel(run_terms(STARTER)[0], len(predicates), *digests)
    monkeypatch.setattr(migrate, "_RELATION_MODELS", (known,))
    monkeypatch.setattr("relgraph.relations.export.RELATION_TERMS", [known.term])
