"""One set of scenes, written in every format."""

import json
import random
import re
import tracemalloc

import h5py
import numpy as np
import pytest

from relgraph import EDGE, InputError, RelationDataset, score, train_relations
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.relations import has_val, iter_relations, read_relations, visual_genome
from relgraph.relations.annotations import AnnotationReader

CLASSES, PREDICATES = ["person", "horse", "café"], ["on", "next to"]


def scenes(count=4):
    """Every box is in a relation, first mentioned in order, so all formats can hold them."""
    rng, images = random.Random(count), []
    for number in range(count):
        image = AnnotatedImage(
            str(5000 + number), file_name=f"{5000 + number}.jpg", size=(256, 512)
        )
        for _ in range(0 if number == 1 else rng.randint(2, 5)):
            x, y, w, h = (rng.randint(1, 120) for _ in range(4))
            box = image.add_box((x, y, x + w, y + h), rng.choice(CLASSES))
            image.triples += [(box - 1, rng.choice(PREDICATES), box)] if box else []
        images.append(image)
    return images


def dump(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    return path


def size(image):
    return dict(zip(("width", "height"), image.size, strict=True))


def xywh(box):
    return dict(zip("xywh", (*box[:2], box[2] - box[0], box[3] - box[1]), strict=True))


def image_data(folder, images):
    rows = [{"image_id": int(i.image_id), "coco_id": None, **size(i)} for i in images]
    dump(folder / "image_data.json", [{"image_id": 1592, "width": 1, "height": 1}, *rows])


def write_coco(folder, images):
    content = {"info": {"version": 1}, "annotations": [], "rel_annotations": []}
    for image in images:
        first, of = len(content["annotations"]), {"image_id": float(image.image_id)}
        for n, (box, label) in enumerate(zip(image.boxes, image.labels, strict=True)):
            row = {"category_id": str(CLASSES.index(label)), "bbox": list(xywh(box).values())}
            content["annotations"].append({"id": first + n} | of | row)
        for s, p, o in image.triples:
            ends = {"subject_id": first + s, "object_id": first + o}
            content["rel_annotations"].append(of | ends | {"predicate_id": PREDICATES.index(p)})
    content["images"] = [{"id": i.image_id, "file_name": i.file_name, **size(i)} for i in images]
    for key, names in (("categories", CLASSES), ("rel_categories", PREDICATES)):
        content[key] = [{"id": n, "name": name.title()} for n, name in enumerate(names)]
    return dump(folder / "Train.JSON", content)


def write_vrd(folder, images):
    def end(image, n):
        x1, y1, x2, y2 = image.boxes[n]
        return {"category": CLASSES.index(image.labels[n]), "bbox": [y1, y2, x1, x2]}

    dump(folder / "objects.json", CLASSES)
    dump(folder / "predicates.json", PREDICATES)
    dump(folder / "train_image_metadata.json", {i.file_name: size(i) for i in images})
    content = {
        i.file_name: [
            {"predicate": PREDICATES.index(p), "subject": end(i, s), "object": end(i, o)}
            for s, p, o in i.triples
        ]
        for i in images
    }
    return dump(folder / "annotations_train.json", content)


def vg_object(image, n):
    name = {"name": image.labels[n].upper()} if n % 2 else {"names": [image.labels[n], "thing"]}
    return {"object_id": 70 + n} | name | xywh(image.boxes[n])


def write_relationships(folder, images):
    image_data(folder, images)
    content = [
        {
            "relationships": [
                {"predicate": p.upper(), "subject": vg_object(i, s), "object": vg_object(i, o)}
                for s, p, o in i.triples
            ],
            "image_id": int(i.image_id),
        }
        for i in images
    ]
    return dump(folder / "relationships.json", content)


def write_scene_graphs(folder, images):
    image_data(folder, images)
    content = [
        {
            "image_id": int(i.image_id),
            "objects": [vg_object(i, n) for n in range(len(i.boxes))],
            "relationships": [
                {"predicate": p, "subject_id": 70 + s, "object_id": 70 + o}
                for s, p, o in [*i.triples, (0, "on", 99)]  # the last one dangles
            ],
        }
        for i in images
    ]
    return dump(folder / "scene_graphs.json", content)


def write_gqa(folder, images):
    def box(image, n):
        relations = [{"name": p, "object": f"b{o}"} for s, p, o in image.triples if s == n]
        return {"name": image.labels[n], "relations": relations} | xywh(image.boxes[n])

    content = {
        i.image_id: size(i) | {"objects": {f"b{n}": box(i, n) for n in range(len(i.boxes))}}
        for i in images
    }
    return dump(folder / "train_sceneGraphs.json", content)


def write_psg(folder, images):
    data = [
        {"image_id": i.image_id, "file_name": i.file_name, "coco_image_id": None}
        | size(i)
        | {
            "annotations": [
                {"bbox": box, "category_id": CLASSES.index(label)}
                for box, label in zip(i.boxes, i.labels, strict=True)
            ],
            "relations": [[s, o, PREDICATES.index(p)] for s, p, o in i.triples],
        }
        for i in images
    ]
    names = {"thing_classes": CLASSES[:2], "stuff_classes": CLASSES[2:]}
    rest = {"predicate_classes": PREDICATES, "test_image_ids": [images[-1].image_id]}
    return dump(folder / "psg.json", {"data": data} | names | rest)


def write_vg150(folder, images):
    image_data(folder, images)
    names = {"idx_to_label": CLASSES, "idx_to_predicate": PREDICATES}
    dump(folder / "VG-SGG-dicts.json", {key: dict(enumerate(n, 1)) for key, n in names.items()})
    boxes, labels, ends, predicates, spans = [], [], [], [], []
    for i in images:
        span = [
            len(boxes),
            len(boxes) + len(i.boxes) - 1,
            len(ends),
            len(ends) + len(i.triples) - 1,
        ]
        spans.append(span if i.boxes else [-1] * 4)
        ends += [[len(boxes) + s, len(boxes) + o] for s, _, o in i.triples]
        predicates += [PREDICATES.index(p) + 1 for _, p, _ in i.triples]
        boxes += [[x1 + x2, y1 + y2, 2 * (x2 - x1), 2 * (y2 - y1)] for x1, y1, x2, y2 in i.boxes]
        labels += [[CLASSES.index(label) + 1] for label in i.labels]
    with h5py.File(folder / "VG-SGG.h5", "w") as file:
        file.update(boxes_1024=boxes, labels=labels, relationships=ends, predicates=predicates)
        file["split"] = [0] * (len(images) - 1) + [2]
        keys = ["first_box", "last_box", "first_rel", "last_rel"]
        file.update({f"img_to_{k}": v for k, v in zip(keys, np.array(spans).T, strict=True)})
    return folder / "VG-SGG.h5"


STREAMED = [write_vrd, write_relationships, write_scene_graphs, write_gqa, write_psg]


@pytest.mark.parametrize("write", [write_coco, write_vg150, *STREAMED])
def test_every_format_gives_the_same_scenes(tmp_path, write):
    expected = scenes(12)
    file = write(tmp_path, expected)
    for image in expected if write is write_vrd else []:
        image.image_id = image.file_name
    assert read_relations(file) == read_relations(tmp_path) == expected


@pytest.mark.parametrize("write", [write_vg150, write_psg])
def test_splits_inside_a_file(tmp_path, write):
    write(tmp_path, images := scenes())
    assert read_relations(tmp_path, "train") == images[:-1]
    assert read_relations(tmp_path, "test") == images[-1:]


def test_a_folder_without_splits_is_not_taken_for_test_data(tmp_path):
    write_relationships(tmp_path, scenes())
    with pytest.raises(InputError, match=r"no test\.json"):
        read_relations(tmp_path, "test")


@pytest.mark.parametrize("write", [write_coco, write_vg150, *STREAMED])
def test_a_corrupt_record_is_named_or_skipped(tmp_path, caplog, write):
    images = scenes()
    images[2].boxes[-1] = (9, 9, 5, 5)
    file = write(tmp_path, images)
    with pytest.raises(InputError, match=rf"{file.name}, .*5002.*inverted.*--skip-corrupt"):
        read_relations(file)
    found = read_relations(file, skip_corrupt=True)
    assert [i.triples for i in found[:2] + found[-1:]] == [images[n].triples for n in (0, 1, 3)]
    assert (9, 9, 5, 5) not in [box for image in found for box in image.boxes]
    assert re.search(r"skipped \d+ corrupt row", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_relationships, write_gqa, write_psg])
def test_ten_times_the_images_take_no_more_memory(tmp_path, write):
    peaks = []
    for count in (200, 2000):
        file = write(tmp_path, scenes(count))
        (tmp_path / "image_data.json").unlink(missing_ok=True)
        tracemalloc.start()
        assert sum(1 for _ in iter_relations(file)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"images": [{"id": 1}', "not valid JSON"),
        ("a.json", b"", "not valid JSON"),
        ("a.json", '{"images": []}'.encode("utf-16"), "not UTF-8"),
        ("a.json", b'[{"image_id": 1, "caption": "a"}]', "not a relation file in a known format"),
        ("a.json", b'{"idx_to_label": {}}', "give VG-SGG.h5"),
        ("VG-SGG.h5", b"cut", "not a readable HDF5 file"),
        ("image_data.json", b"[]", "has 4 images, but"),
    ],
)
def test_unreadable_files(tmp_path, name, content, message):
    write_vg150(tmp_path, scenes())
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_relations(tmp_path / name if name == "a.json" else tmp_path)


@pytest.mark.real_data
def test_the_real_samples(data):
    samples = data / "samples"
    with pytest.raises(InputError, match="record 15: 'image_id' is missing"):
        read_relations(samples / "vg_relationships.json")
    vg = read_relations(samples / "vg_relationships.json", skip_corrupt=True)
    assert (len(vg), sum(len(image.triples) for image in vg)) == (14, 550)
    assert (vg[0].labels[:2], vg[0].triples[0]) == (["shade", "sidewalk"], (0, "on", 1))
    assert vg[0].boxes[0] == (119, 338, 393, 530)

    gqa = read_relations(samples / "gqa_sceneGraphs.json")
    assert [len(image.triples) for image in gqa] == [61, 26, 76, 15]
    assert (gqa[0].labels[0], gqa[0].boxes[0]) == ("pipe", (104, 1, 121, 168))

    [psg] = read_relations(samples / "psg_record.json")
    assert (psg.coco_id, psg.size, psg.boxes[0]) == ("417720", (480, 640), (49, 162, 207, 617))
    assert psg.triples[1] == (0, "predicate 14", 6)

    classes, predicates = visual_genome.read_names(samples / "VG-SGG-dicts.json")
    assert (len(classes), len(predicates), classes["1"]) == (150, 50, "airplane")


def drawn(cli, source, out, *flags):
    cli("relgraph", "draw", source, "--out", out, "--format", "json", *flags)
    return {file.stem: json.loads(file.read_text()) for file in sorted(out.rglob("*.json"))}


def said(graph):
    names = [box["label"] for box in graph["boxes"]]
    return [(names[r["subject"]], r["predicate"], names[r["object"]]) for r in graph["relations"]]


@pytest.mark.parametrize(
    "source",
    ["sgg-benchmark-folder/data", "reltr-rel-json/data", "reltr-rel-json/data/rel.json"],
)
def test_folders_of_coco_files(cli, cases, tmp_path, source):
    graphs = drawn(cli, cases / source, tmp_path)
    assert {key: said(g) for key, g in graphs.items()} == {
        str(n): [("cup", "on", "shelf")] for n in range(6)
    }
    assert [image.image_id for image in read_relations(cases / source, "val")] == ["3"]
    assert has_val(cases / source)


def test_splits_that_each_count_from_the_same_id(tmp_path):
    for split in ("train", "valid"):
        (tmp_path / split).mkdir()
        write_coco(tmp_path / split, scenes(1)).rename(tmp_path / split / "_annotations.coco.json")
    found = [(image.image_id, image.file_name) for image in read_relations(tmp_path)]
    assert found == [("5000", "train/5000.jpg"), ("valid/5000", "valid/5000.jpg")]


def write_split_folders(folder, images):
    """Each split counts its images from the same id, and has other boxes under it."""
    for split, part in (("train", scenes(5)), ("test", images)):
        (folder / split).mkdir()
        write_coco(folder / split, part).rename(folder / split / "_annotations.coco.json")
    return folder


def write_graph_files(folder, images):
    for image in images:
        boxes = [{"label": n, "xyxy": b} for n, b in zip(image.labels, image.boxes, strict=True)]
        relations = [{"subject": s, "predicate": p, "object": o} for s, p, o in image.triples]
        record = {"image_id": image.file_name, "boxes": boxes, "relations": relations}
        dump(folder / f"{image.file_name}.json", record | size(image))
    return folder


WRITERS = [write_coco, write_split_folders, write_vg150, write_graph_files, *STREAMED]
CASES = ["sgg-benchmark-folder/data", "reltr-rel-json/data", "hico-det/test.json"]


@pytest.fixture(params=WRITERS + CASES)
def any_format(request, tmp_path, cases):
    """Flickr30k Entities, the one other format, is in ``test_entities.py``."""
    if request.param in CASES:
        return cases / request.param
    images = scenes(6)
    images[-1].triples += [(0, "on", 1), (0, "next to", 1), (1, "on", 1)]  # a repeat, and a loop
    (tmp_path / "truth").mkdir()
    return request.param(tmp_path / "truth", images)


def test_the_truth_scored_as_a_prediction_has_a_recall_of_1(cli, any_format, tmp_path):
    drawn(cli, any_format, tmp_path / "out", "--limit", "all")
    printed = cli("relgraph", "score", any_format, "--relations", any_format, "--json").out
    others = (
        score(source, any_format) for source in (tmp_path / "out", RelationDataset(any_format))
    )
    for result in (json.loads(printed), *others):
        assert [result["no_constraint"][key] for key in ("R@100", "mR@100", "F1@100")] == [1, 1, 1]
        assert result["triples"] and not result["without_prediction"]


def test_every_format_is_a_data_set(any_format):
    dataset = RelationDataset(any_format)
    for graph, image in zip(dataset, read_relations(any_format), strict=True):
        rows = zip(*graph[EDGE].edge_index.tolist(), graph[EDGE].predicate.tolist(), strict=True)
        assert [(s, dataset.names.predicates[p], o) for s, o, p in rows] == image.triples
        assert [dataset.names.classes[n] for n in graph["box"].label] == image.labels
        assert graph["box"].xyxy.tolist() == list(map(list, image.boxes))
        assert (graph.image_id, graph.names) == (image.image_id, dataset.names)


def test_hico_det(cli, cases, tmp_path):
    graph = drawn(cli, cases / "hico-det/test.json", tmp_path / "out")["a.jpg"]
    assert said(graph) == [("person", "sit on", "bench")]
    content = json.loads((cases / "hico-det/test.json").read_text())
    content["verbs"].append("no_interaction")
    content["annotation"] = [
        {k: v * 2 for k, v in content["annotation"][0].items()} | {"verb": [1, 0]}
    ]
    dump(tmp_path / "instances_train2015.json", content)
    [image] = read_relations(tmp_path, "train")
    assert (image.boxes, image.triples) == ([(9, 9, 60, 90), (39, 49, 150, 95)], [(0, "sit on", 1)])


def test_hico_dets_redrawn_boxes_are_one_object(tmp_path):
    people = [[1, 1, 100, 100], [3, 2, 101, 99], [61, 1, 160, 100], [2, 2, 100, 100]]
    objects = [[1, 90, 200, 150], [2, 92, 198, 150], [1, 90, 200, 150], [1, 1, 99, 99]]
    row = {"boxes_h": people, "boxes_o": objects, "object": [0, 0, 0, 1], "verb": [0, 0, 0, 1]}
    content = {"annotation": [row], "filenames": ["a.jpg"], "size": [[200, 150]]}
    content |= {"objects": ["dining_table", "person"], "verbs": ["sit_at", "hug"]}
    dump(tmp_path / "a.json", content)
    [image] = read_relations(tmp_path / "a.json")
    assert image.labels == ["person", "dining table", "person", "person"]
    assert image.triples == [(0, "sit at", 1), (2, "sit at", 1), (0, "hug", 3)]


def test_sgg_benchmarks_plain_predicates_are_numbered_from_one(tmp_path, relation_file):
    content = json.loads(relation_file.read_text()) | {"rel_categories": ["riding", "Leading"]}
    dump(tmp_path / "a.json", content)
    assert read_relations(tmp_path / "a.json") == read_relations(relation_file)
    content["rel_annotations"][-1]["predicate_id"] = 0
    dump(tmp_path / "a.json", content)
    with pytest.raises(InputError, match="predicate_id 0 is not listed"):
        read_relations(tmp_path / "a.json")


def test_an_own_h5_file_names_its_photos_and_splits(cases):
    images = read_relations(cases / "h5-file-name/data")
    assert [(i.image_id, i.file_name) for i in images] == [
        (f"{n}", f"{n + 1}.jpg") for n in range(3)
    ]
    parts = (read_relations(cases / "h5-split-rel/data", s) for s in ("test", "val", "train"))
    assert ["".join(image.image_id for image in part) for part in parts] == ["12", "3", "456"]


def test_an_own_h5_file_keeps_the_ids_that_vg150_lacks(tmp_path):
    images = scenes()
    images[0].image_id, images[0].file_name = "1592", "1592.jpg"
    write_vg150(tmp_path, images)
    dump(tmp_path / "image_data.json", json.loads((tmp_path / "image_data.json").read_text())[1:])
    assert read_relations(tmp_path) == images


def train_and_val(path):
    parts = AnnotationReader(None, False).train_and_val(path, 0.1)
    return [[int(image.image_id) - 5000 for image in part] for part in parts]


def test_vg150_validates_on_its_first_images_that_have_relations(tmp_path, monkeypatch):
    file = write_vg150(tmp_path, scenes(8))
    monkeypatch.setattr(visual_genome, "VG150_VAL", 3)
    assert len(train_and_val(file)[1]) == 1  # a share, as of any data set
    monkeypatch.setattr(visual_genome, "VG150_IMAGES", 8)
    assert train_and_val(file) == train_and_val(tmp_path) == [[1, 4, 5, 6], [0, 2, 3]]


@pytest.mark.slow
def test_a_vg150_run_that_held_out_a_share_goes_on_with_it(tmp_path, monkeypatch, caplog):
    file, settings = write_vg150(tmp_path, scenes(8)), {"xe.epochs": 1, "model.width": 8}
    with monkeypatch.context() as patch:  # begin it as an earlier release did
        patch.setattr("relgraph.relations.train.began_without_rules", lambda data: True)
        train_relations("motifs", tmp_path / "run", relations=file, settings=settings)
    record = tmp_path / "run" / "data.json"
    record.write_text(json.dumps({"fingerprint": json.loads(record.read_text())["fingerprint"]}))
    monkeypatch.setattr(visual_genome, "VG150_VAL", 3)
    monkeypatch.setattr(visual_genome, "VG150_IMAGES", 8)
    with caplog.at_level("INFO", "relgraph"):
        train_relations("motifs", tmp_path / "run", relations=file, settings=settings)
    assert "5 training and 1 validation images" in caplog.text


def test_shares_become_pixels_with_a_warning(cases, caplog):
    assert read_relations(cases / "small/rel_norm.json")[0].boxes[1] == (150, 105, 370, 240)
    assert "image 1 and 1 more: the boxes are all within 0 to 1" in caplog.text


@pytest.mark.parametrize(
    ("size", "warning"),
    [
        ((256, 512), ""),
        ((2, 2), "wholly outside"),
        ((125, 125), "far beyond"),
        ((900, 900), "corner"),
    ],
)
def test_boxes_that_do_not_fit_their_images_get_a_warning(tmp_path, caplog, size, warning):
    for image in (images := scenes()):
        image.size = size
    assert read_relations(write_gqa(tmp_path, images)) == images
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


def test_a_refusal_names_the_keys_that_were_found(tmp_path):
    with pytest.raises(InputError, match=r"HICO-DET.*Its keys are 'scenes', 'version'"):
        read_relations(dump(tmp_path / "a.json", {"scenes": [], "version": 1}))


def test_an_own_h5_file_is_drawn_on_the_photos_that_it_names(cli, cases, tmp_path, monkeypatch):
    folder, opened = cases / "h5-file-name", []
    monkeypatch.setattr("relgraph.drawing.folder.open_photo", lambda path: opened.append(path.name))
    graphs = drawn(cli, folder / "data", tmp_path, "--photos", folder / "photos")
    assert dict(zip(graphs, opened, strict=True)) == {"0": "1.jpg", "1": "2.jpg", "2": "3.jpg"}
