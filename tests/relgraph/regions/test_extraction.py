import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from relgraph import InputError, RegionStore
from relgraph.io.photos import find_photos
from relgraph.regions import extraction
from relgraph.regions.config import RegionConfig
from relgraph.regions.extractor import RegionExtractor


@pytest.fixture
def config(tiny_models):
    folders = {"detector": str(tiny_models / "detector"), "backbone": str(tiny_models / "siglip")}
    return RegionConfig(size=32, min_score=0, max_boxes=3, max_overlap=0.8, grid=2, **folders)


@pytest.fixture
def seen(monkeypatch):
    """The ids that reach the models."""
    ids, call = [], RegionExtractor.__call__
    monkeypatch.setattr(
        RegionExtractor, "__call__", lambda self, photos: ids.extend(photos) or call(self, photos)
    )
    return ids


def test_boxes_are_capped_sorted_distinct_and_inside_the_photo(config):
    [graph] = RegionExtractor(config)({"a": Image.effect_noise((90, 40), 60).convert("RGB")})
    boxes = graph["box"]
    assert (boxes.x.shape, graph["cell"].x.shape) == ((3, 16), (4, 16))
    assert boxes.score.tolist() == sorted(boxes.score.tolist(), reverse=True)
    assert ((boxes.xyxy >= 0) & (boxes.xyxy <= torch.tensor([90, 40, 90, 40]))).all()
    assert box_iou(boxes.xyxy, boxes.xyxy).triu(1).max() <= config.max_overlap


def test_a_photo_and_its_squashed_copy_get_the_same_regions(config, tmp_path, write_photos):
    photo = Image.open(write_photos(tmp_path, 1) / "00.png")
    a, b = RegionExtractor(config)({"a": photo, "b": photo.resize((32, 32))})
    for key in ("x", "pos", "label"):
        torch.testing.assert_close(a["box"][key], b["box"][key], atol=5e-3, rtol=0)


def test_model_folders_are_recorded_in_full(tiny_models, monkeypatch):
    monkeypatch.chdir(tiny_models)
    assert RegionConfig(backbone="./siglip").backbone == str(tiny_models.resolve() / "siglip")


def test_no_boxes(config, tmp_path, write_photos):
    config.min_score = 1
    extraction.extract(find_photos([write_photos(tmp_path / "p", 2)]), tmp_path / "s", config)
    assert [graph["box"].x.shape for graph in RegionStore(tmp_path / "s")] == [(0, 16)] * 2


def test_only_new_and_changed_photos_are_extracted(config, tmp_path, write_photos, seen):
    folder = write_photos(tmp_path / "photos", 3)
    extraction.extract(find_photos([folder]), tmp_path / "store", config)
    write_photos(folder, 4)
    Image.new("RGB", (7, 5)).save(folder / "01.png")
    for _ in range(2):
        extraction.extract(find_photos([folder]), tmp_path / "store", config)
    assert seen == ["00.png", "01.png", "02.png", "01.png", "03.png"]
    assert RegionStore(tmp_path / "store")[1]["image"].wh.tolist() == [[7, 5]]


def test_an_interrupted_extraction_keeps_its_work(
    config, tmp_path, write_photos, seen, monkeypatch
):
    photos = find_photos([write_photos(tmp_path / "photos", 6)])

    def interrupted(items, *_):
        yield from list(items)[: extraction.BATCH_SIZE]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(extraction, "progress", interrupted)
        extraction.extract(photos, tmp_path / "store", config)
    extraction.extract(photos, tmp_path / "store", config)
    assert seen == RegionStore(tmp_path / "store").ids == list(photos)


def test_another_recipe_is_refused_by_name(config, tmp_path, write_photos):
    photos = find_photos([write_photos(tmp_path / "photos", 1)])
    extraction.extract(photos, tmp_path / "store", config)
    config.grid = 5
    with pytest.raises(InputError, match="grid is 2, not 5"):
        extraction.extract(photos, tmp_path / "store", config)
