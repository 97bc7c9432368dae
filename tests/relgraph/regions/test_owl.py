"""Text-prompted detectors, the names that they are given, and one box for each object."""

import itertools
import json

import pytest
import torch
import transformers as hf
from PIL import Image

from relgraph import InputError, RegionStore
from relgraph.geometry import iou, position_code
from relgraph.io.class_lists import names_to_look_for
from relgraph.language.names import default_names
from relgraph.regions import words
from relgraph.regions.attributes import histograms
from relgraph.regions.box_corrector import BoxCorrector
from relgraph.regions.config import RegionConfig
from relgraph.regions.detectors import Detections, same_object, suppress_duplicates
from relgraph.regions.extractor import RegionExtractor
from relgraph.regions.naming import Candidates, Namer

NAMES = ["cup", "desk lamp"]


def noise(width, height):
    return Image.merge("RGB", [Image.linear_gradient("L").rotate(a) for a in (0, 90, 45)]).resize(
        (width, height)
    )


def detector(folder, precision="fp32", **settings):
    recipe = RegionConfig(
        "detr", str(folder), **{"size": 32, "square": True, "names": NAMES} | settings
    ).recipe(features=False)
    return RegionExtractor(recipe, precision=precision).detector


@pytest.mark.parametrize("family", ["owlvit", "owlv2"])
def test_boxes_and_logits_equal_those_of_transformers(tiny_owls, family):
    folder, photo = tiny_owls / family, noise(32, 32 if family == "owlvit" else 20)
    [ours] = detector(folder).propose([photo])
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    texts = [words.PROMPT.format(name) for name in NAMES]
    tokens = hf.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    model = hf.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    output = model(**tokens, **processor(images=photo, return_tensors="pt"))
    [theirs] = processor.post_process_object_detection(output, -1, [photo.size[::-1]])
    inside = theirs["boxes"].clamp(min=0).minimum(torch.tensor(photo.size).tile(2))
    torch.testing.assert_close(ours.xyxy, inside, atol=0.05, rtol=0)
    torch.testing.assert_close(ours.logits, output.logits[0], atol=0.02, rtol=0)


def test_in_bf16_boxes_stay_in_fp32(tiny_owls):
    [exact], [fast] = (
        detector(tiny_owls / "owlvit", precision).propose([noise(1024, 1024)])
        for precision in ("fp32", "bf16")
    )
    assert not fast.xyxy.equal(exact.xyxy) and iou(fast.xyxy, exact.xyxy).min() > 0.9
    width = (fast.xyxy[:, 2] - fast.xyxy[:, 0])[(fast.xyxy % 1024 > 0).all(-1)]
    assert (width - width.bfloat16()).abs().max() > 0.1


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (50, 70)])
@pytest.mark.parametrize("square", [True, False])
def test_any_shape_of_photo_and_any_size(tiny_owls, size, square):
    [found] = detector(tiny_owls / "owlv2", size=45, square=square, min_score=0)([noise(*size)])
    assert ((found.xyxy >= 0) & (found.xyxy <= torch.tensor(size).tile(2))).all()
    assert (found.xyxy[:, 2:] > found.xyxy[:, :2]).all()


def test_a_name_is_embedded_once(tiny_owls, monkeypatch):
    embed, asked, model = words.embed_texts, [], str(tiny_owls / "owlvit")
    monkeypatch.setattr(words, "embed_texts", lambda *a: asked.extend(a[1]) or embed(*a))
    first, second = (words.name_vectors(model, list(names)) for names in ("pq", "rqpr"))
    assert asked == [words.PROMPT.format(name) for name in "pqr"]
    assert first.equal(second[[2, 1]])


def test_extract_stores_the_users_names_and_says_which_are_nowhere(
    cli, tmp_path, tiny_owls, tiny_models, write_photos
):
    command = ["relgraph", "extract", write_photos(tmp_path / "photos", 1), "--out", tmp_path / "s"]
    flags = ["--regions.detector", tiny_owls / "owlv2", "--regions.attributes", "false"]
    flags += ["--regions.backbone", tiny_models / "siglip", "--regions.max_boxes", 1]
    printed = cli(*command, *flags, "--names", "Cup, desk  lamp,cup,")
    graph = RegionStore(tmp_path / "s")[0]
    assert list(graph.names.classes) == json.loads(graph.recipe)["names"] == NAMES
    assert f"found nowhere: {NAMES[1 - graph['box'].label.item()]!r}." in printed.err
    assert (
        "names is ['cup', 'desk lamp'], not ['cup']" in cli(*command, "--names=cup", status=1).err
    )


def test_a_detector_with_fixed_classes_refuses_names(tiny_models):
    with pytest.raises(InputError, match="need a text-prompted detector"):
        detector(tiny_models / "detector")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cup\ndesk lamp\n"),
        ("a.txt", "cup, desk lamp"),
        ("A.CSV", '\ufeffCup;\r\n;\r\n"Desk  Lamp";\r\n'),
        ("a.json", '["cup", "desk lamp"]'),
        ("a.csv", "sep=;\n# exported today\n" + "\n".join(NAMES)),
    ],
)
def test_files_of_names(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert (
        RegionConfig("detr", names=names_to_look_for(str(tmp_path / name)))
        .recipe(features=False)
        .names
        == NAMES
    )


@pytest.mark.parametrize("names", [[" "], [], list(map(str, range(10_001)))])
def test_no_names_or_too_many(names):
    with pytest.raises(InputError, match="give 1 to 10,000"):
        RegionConfig("detr", names=names).recipe(features=False)


def kept(*rows):
    """The names that survive, of (name, score, box) rows."""
    listed = default_names()
    label = torch.tensor([listed.numbers[row[0]] for row in rows])
    found = Detections(
        torch.tensor([r[2] for r in rows]).float(), label, torch.tensor([r[1] for r in rows])
    )
    best = suppress_duplicates(
        found, RegionConfig("detr", min_score=0.1).recipe(features=False), Namer().duplicates(found)
    )
    return [listed.names[number] for number in best.label]


@pytest.mark.parametrize(
    ("first", "second", "box", "both"),
    [
        ("banana", "banana", [10, 10, 30, 30], False),  # a part of it
        ("banana", "banana", [90, 0, 190, 100], True),  # its neighbour
        ("banana", "apple", [10, 10, 30, 30], True),
        ("sign", "street sign", [0, 0, 100, 50], False),
        ("man", "person", [0, 0, 100, 50], False),
        ("man", "child", [10, 10, 30, 50], True),  # in front of him
        ("man", "shirt", [0, 0, 100, 50], True),
        ("grass", "grass", [200, 0, 300, 100], False),
    ],
)
def test_one_object_is_one_box(first, second, box, both):
    assert kept((first, 0.9, [0, 0, 100, 100]), (second, 0.6, box)) == [first, second][: 1 + both]


@pytest.mark.parametrize(("name", "count"), [("toilet", 1), ("man", 2)])
def test_a_weak_box_at_a_things_edge_is_a_part_of_it(name, count):
    assert len(kept((name, 0.9, [0, 0, 100, 100]), (name, 0.2, [80, 0, 180, 100]))) == count


@pytest.mark.parametrize("seed", range(10))
def test_kept_boxes_are_the_best_and_never_doubles(seed):
    torch.manual_seed(seed)
    corner, size = 50 * torch.rand(2, 40, 2)
    found = Detections(torch.cat([corner, corner + size], -1), torch.arange(40), torch.rand(40))
    duplicates = same_object(found, torch.zeros(40, dtype=torch.bool))
    best = suppress_duplicates(
        found, RegionConfig("detr", min_score=0.2, max_boxes=40).recipe(features=False), duplicates
    ).label.tolist()
    assert not any(duplicates[a, b] for a, b in itertools.combinations(best, 2))
    for box in set(range(40)) - set(best):
        better = [other for other in best if found.score[other] > found.score[box]]
        assert found.score[box] <= 0.2 or duplicates[better, box].any()


def test_histograms_count_a_box_and_its_middle():
    photo = Image.new("RGB", (64, 64), "red")
    photo.paste("blue", (8, 8, 24, 24))
    whole, middle = histograms(photo, torch.tensor([[0.0, 0, 32, 32]])).view(2, 64)
    assert (whole[3], whole[48], middle[48]) == (0.75, 0.25, 1)


def random_boxes(*shape):
    corner, size = 0.5 * torch.rand(2, *shape, 2)
    return torch.cat([corner, corner + size], -1)


def test_the_namer_judges_a_photo_alike_in_any_batch_and_any_order_of_its_boxes():
    namer, xyxy = Namer.load(), random_boxes(3, 7)
    logits = torch.randn(3, 7, len(default_names().names)) - 6
    looks = (torch.randn(3, rows, channels) for rows, channels in ((7, 512), (7, 768), (1, 768)))
    batch = Candidates(xyxy, position_code(xyxy, torch.ones(2)), logits, *looks)
    together, order = namer(batch), torch.randperm(7)
    alone = namer(Candidates(*(part[1][order] for part in batch[:-1]), batch.whole[1]))
    wanted = together.logits[1][order], together.mentioned[1][order], together.said[1]
    torch.testing.assert_close(tuple(alone), wanted, atol=1e-3, rtol=1e-3)


def test_boxes_move_up_and_left_but_not_at_the_detectors_own_size():
    correct, xyxy = BoxCorrector.load(), 0.2 + 0.6 * random_boxes(500)
    embedding = torch.nn.functional.normalize(torch.randn(500, 512))
    moved = correct(xyxy, embedding)
    assert ((moved - xyxy).mean(0)[2:] < -0.003).all()
    assert torch.equal(correct(xyxy, embedding, size=768), xyxy)
    wild = correct(random_boxes(500) ** 4, embedding, size=32)
    assert (wild[:, 2:] >= wild[:, :2]).all() and 0 <= wild.min() <= wild.max() <= 1
