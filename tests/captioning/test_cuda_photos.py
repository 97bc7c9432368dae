"""The default way from a photo to a steered caption, on a GPU against the CPU.

The starters are the shipped ones. OWL-ViT and SigLIP are made here, so nothing is downloaded.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

import captioning
import relgraph
from captioning import Captioner
from relgraph.geometry import iou
from relgraph.regions.config import OWL_VIT, SIGLIP, DetectorConfig
from relgraph.regions.extractor import RegionExtractor

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and -m cuda"),
]

CPU, GPU = torch.device("cpu"), torch.device("cuda")
PHOTO = Path(captioning.__file__).parent / "demo.jpg"


@pytest.fixture
def on_each_device():
    """Call a function with the CPU chosen, then with the GPU."""

    def call(function):
        results = []
        for device in (CPU, GPU):
            relgraph.use_device(device)
            results.append(function())
        return results

    yield call
    relgraph.use_device(None)


@pytest.fixture
def default_models(publish, tiny_owls, siglip, tmp_path):
    """Untrained one-layer models with the default ones' names, and the widths of their outputs."""
    owl = hf.AutoConfig.from_pretrained(tiny_owls / "owlvit")
    owl.text_config.hidden_size = owl.projection_dim = 512
    owl.vision_config.patch_size = 32
    owl.vision_config.image_size = 512
    both = hf.AutoConfig.from_pretrained(siglip)
    both.vision_config.hidden_size = both.text_config.projection_size = 768
    detector = hf.OwlViTForObjectDetection(owl)
    for weight in (*detector.box_head.parameters(), *detector.class_head.parameters()):
        weight.data.normal_(std=0.2)
    for name, source, model in (
        (OWL_VIT, tiny_owls / "owlvit", detector),
        (SIGLIP, siglip, hf.SiglipModel(both)),
    ):
        folder = shutil.copytree(source, tmp_path / name)
        model.save_pretrained(folder)
        publish(folder, name)


@pytest.fixture
def photos():
    photo = Image.open(PHOTO).convert("RGB")
    return [photo, photo.rotate(90, expand=True), photo.crop((0, 0, 200, 90))]


@pytest.mark.parametrize("family", ["owlvit", "owlv2"])
@pytest.mark.parametrize(("precision", "overlap"), [("fp32", 0.99), ("auto", 0.9), ("fp16", 0.9)])
def test_a_prompted_detector(tiny_owls, photos, family, precision, overlap):
    config = DetectorConfig(str(tiny_owls / family), size=32, square=True, names=["cup", "lamp"])
    plain = RegionExtractor(config, precision="fp32", device=CPU).detector.propose(photos)
    found = RegionExtractor(config, precision=precision, device=GPU).detector.propose(photos)
    for ours, wanted in zip(found, plain, strict=True):
        large = (wanted.xyxy[:, 2:] - wanted.xyxy[:, :2]).amin(-1) > 8
        assert iou(ours.xyxy, wanted.xyxy)[large].min() > overlap
        assert torch.cosine_similarity(ours.embedding, wanted.embedding).min() > 0.99
        assert torch.cosine_similarity(ours.logits.flatten(), wanted.logits.flatten(), dim=0) > 0.99


@pytest.mark.parametrize("family", ["owlvit", "siglip"])
def test_a_text_encoder(on_each_device, made_up_vectors, tiny_owls, siglip, family):
    model = str(siglip if family == "siglip" else tiny_owls / family)
    plain, found = on_each_device(
        lambda: made_up_vectors(model, ["a red photo", "a zebra", "blue"])
    )
    assert torch.cosine_similarity(found, plain).min() > 0.999


@pytest.mark.parametrize(
    "request_",
    [{"follow": True}, {"follow": True, "require": ["red kite"]}],
    ids=["follow", "require"],
)
def test_the_starter_follows_a_graph(on_each_device, default_models, tmp_path, request_):
    boxes = [
        {"label": "woman", "xyxy": [180, 40, 300, 260]},
        {"label": "horse", "xyxy": [90, 130, 430, 400], "attributes": ["brown"]},
    ]
    relations = [{"subject": 0, "predicate": "riding", "object": 1}]
    content = {"image_id": "ride", "width": 640, "height": 480}
    (path := tmp_path / "ride.json").write_text(
        json.dumps(content | {"boxes": boxes, "relations": relations})
    )
    for caption in on_each_device(lambda: Captioner.load().caption(path, **request_)):
        for words in ("woman", "riding", "brown horse", *request_.get("require", ())):
            assert words in caption


def test_from_a_photo_to_a_caption_about_one_box(on_each_device, default_models):
    boxes, names = [[20, 20, 150, 200], [100, 60, 180, 140]], ["man", "camera"]

    def describe():
        found = relgraph.graph_from_photo(
            PHOTO, features=True, preset="open", regions={"min_score": 0}
        )
        given = relgraph.graph_from_boxes(boxes, names, Image.open(PHOTO).size, photo=PHOTO)
        assert len(found["box"].x) and found["box"].x.isfinite().all()
        assert "camera" in Captioner.load().caption(given, about=["camera"])
        return torch.cat([found["cell"].x, given["box"].x])

    plain, found = on_each_device(describe)
    assert torch.cosine_similarity(found, plain).min() > 0.99
