"""Every layout of one random data set gives the same boxes, and damage does not pass silently."""

import warnings
from collections import Counter
from operator import attrgetter

import numpy as np
import pytest
from export_layouts import LAYOUTS, Scene, coco_content, put, random_scenes, voc_text

from sharedparts.features.annotations.annotated import annotated_photos
from sharedparts.features.in_memory import path_and_box
from sharedparts.features.listing import labelled_photos
from sharedparts.features.photos import read_photo

NAME = attrgetter("__name__")
PHOTO, LINE, BOX = Scene("", "p.png", 0, 200, 100, []), "0.25 0.3 0.3 0.4", (20, 10, 60, 40)
DOG = PHOTO._replace(boxes=[("dog", 20, 10, 80, 50)])


def boxes_of(photos):
    """Each box by the shade of its photo, so that a namesake would show."""
    pairs = zip(photos.paths, photos.labels, strict=True)
    return {(int(read_photo(x)[0, 0, 0]), label, *path_and_box(x)[1]) for x, label in pairs}


def expected_of(scenes):
    return {(s.shade, label, x, y, r - x, b - y) for s in scenes for label, x, y, r, b in s.boxes}


def outcome(data):
    """The boxes, or None, and all that was said."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            found, error = annotated_photos(data), ""
            assert found is not None, "The folders' names would be taken for labels."
        except (ValueError, OSError) as refusal:
            found, error = None, str(refusal)
    return found and boxes_of(found), " ".join([error, *(str(x.message) for x in caught)]).strip()


@pytest.mark.parametrize("write", LAYOUTS, ids=NAME)
def test_every_layout_gives_the_same_boxes_splits_and_photos(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        scenes = random_scenes(np.random.default_rng(seed))
        for data in write(tmp_path / str(seed), scenes):
            photos = annotated_photos(data.relative_to(tmp_path) if seed % 2 else data)
            assert boxes_of(photos) == expected_of(scenes)
            counts = Counter(scene.split for scene in scenes)
            assert {
                x.removesuffix("2017"): n for x, n in Counter(photos.split_of.values()).items()
            } == counts


@pytest.mark.parametrize("write", LAYOUTS, ids=NAME)
def test_one_damaged_file_changes_nothing_or_is_named(write, tmp_path):
    rng = np.random.default_rng(0)
    scenes = random_scenes(rng)
    givens, num_named = write(tmp_path, scenes), 0
    files = sorted(x for x in tmp_path.rglob("*.*") if x.is_file())
    weights = np.array([1 if file.suffix == ".png" else 5 for file in files])
    for file in rng.choice(files, 24, p=weights / weights.sum()):
        content = file.read_bytes()
        cut = rng.integers(len(content) + 1)
        damages = [rng.bytes(40) + b"\xff", content[:cut] + b"\xff<\x00{" + content[cut:]]
        # A text file that has lost whole lines or last digits is a valid file with other boxes.
        if file.suffix in (".png", ".xml", ".json"):
            damages += [content[:cut], b""]
        file.write_bytes(damages[rng.integers(len(damages))])
        for data in givens:
            found, said = outcome(data)
            num_named += str(file) in said
            assert found == expected_of(scenes) or str(file) in said, (file, data, said)
        file.write_bytes(content)
    assert num_named > 10


@pytest.mark.parametrize("write", LAYOUTS, ids=NAME)
def test_a_missing_photo_is_named_and_no_namesake_takes_its_place(write, tmp_path):
    scenes = random_scenes(np.random.default_rng(1))
    data = write(tmp_path, scenes)[-1]
    for photo in [x for x in sorted(tmp_path.rglob("1.png")) if "runs" not in x.parts]:
        shade, content = read_photo(photo)[0, 0, 0], photo.read_bytes()
        photo.unlink()
        found, said = outcome(data)
        assert found == {box for box in expected_of(scenes) if box[0] != shade}
        assert found == expected_of(scenes) or str(photo.with_suffix("")) in said
        photo.write_bytes(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("write", LAYOUTS, ids=NAME)
def test_files_saved_on_windows(write, encoding, tmp_path):
    givens = write(tmp_path, scenes := random_scenes(np.random.default_rng(2)))
    for file in (x for x in tmp_path.rglob("*.*") if x.is_file() and x.suffix != ".png"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert [outcome(data) for data in givens] == [(expected_of(scenes), "")] * len(givens)


def coco_with(**changes):
    return coco_content([DOG]) | changes


def one_box(**fields):
    return coco_with(annotations=[{"image_id": 0, "category_id": 0, "bbox": BOX} | fields])


YOLO = {"images/p.png": PHOTO, "labels/p.txt": f"0 {LINE}", "data.yaml": "names: [dog]"}
TABLE = "image,label,xtl,ytl,xbr,ybr"
CVAT = '<annotations><image name="p.png"><box label="dog" xtl="30" ytl="0" xbr="70" ybr="60" rotation="90"/>{}</image></annotations>'  # noqa: E501


@pytest.mark.parametrize(
    ("files", "given", "warning"),
    [
        (YOLO | {"labels/p.txt": "# A comment\n0.0e+00 0,25 0,3 0,3 0,4 7"}, "", ""),
        (YOLO | {"labels/p.txt": f"0 {LINE} 0.1 0.1 2 0.9 0.9 0"}, "", ""),
        (YOLO | {"coco8.yaml": "path: coco8\nnames: [person]"}, "", ""),
        (YOLO | {"other.yaml": "train: images\nnames: [cat]"}, "data.yaml", ""),
        (YOLO | {"data.yaml": "", "labels/classes.TXT": "dog"}, "", ""),
        (YOLO | {"labels/classes.txt": "cat"}, "data.yaml", "classes.txt: it names the classes"),
        (YOLO | {"cfg/a.yaml": "path: ..\ntest: no\nnames: [dog]"}, "cfg/a.yaml", "'no'"),
        (YOLO | {"labels/notes.txt": "To do"}, "", "notes.txt: it is not in the YOLO format"),
        ({"a.json": one_box(bbox=[*map(str, BOX)], image_id="0")}, "a.json", ""),
        ({"a.json": one_box(bbox=[30, 0, 40, 60], attributes={"rotation": 90})}, "", ""),
        ({"p.xml": voc_text(DOG), "a.json": coco_with()}, "", "a.json: it is in the COCO format"),
        ({"p.xml": voc_text(DOG), "cat/q.png": PHOTO}, "", "have no annotation file"),
        ({"a.xml": CVAT.format('<tag label="dog"/>')}, "", "a.xml, tag 2 of p.png"),
        ({"a.csv": f"{TABLE}\np.png,dog,20,10,80,50"}, "", ""),
        ({"a.csv": "Image,Label,X (px),Y (px),W (px),H (px)\np.png,dog,20,10,60,40"}, "", ""),
        ({"labels/p.txt": f"0 {LINE}", "a.names": "dog \ncat", "a.yml": "hostnames: ["}, "", ""),
        ({"a/labels/p.xml": voc_text(DOG), "a/data/p.png": PHOTO}, "a", ""),
        ({"a/train_annotations.json": coco_with(), "a/train/p.png": PHOTO}, "a", ""),
    ],
)  # fmt: skip
def test_what_tools_and_people_write(files, given, warning, tmp_path):
    for name, content in ({"p.png": PHOTO} | files).items():
        put(tmp_path / name, content)
    found, said = outcome(tmp_path / given)
    assert found == {(0, "dog", *BOX)}
    assert warning in said if warning else not said


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (YOLO | {"other.yaml": "names: [cat]"}, "other.yaml name the classes differently"),
        (YOLO | {"labels/p.txt": f"1 {LINE}"}, "line 1 has the class 1"),
        (YOLO | {"labels/p.txt": "0,0.25,0.3,0.3,0.4"}, "p.txt, line 1 is not"),
        (YOLO | {"images/p.jpg": PHOTO}, "could describe"),
        ({"a.json": coco_with(), "b.json": coco_with()}, "b.json describe"),
        ({"a.json": coco_with(categories=[{"id": 0, "name": None}])}, "no name for the id 0"),
        ({"a.json": coco_with(categories=[{"id": 0, "name": x} for x in "ab"])}, "id 0 to both"),
        ({"a.json": coco_with(images=[{"id": 0, "file_name": x} for x in "ab"])}, "id 0 to both"),
        ({"train.txt": "p.png 30,20,70,60,0"}, "train.txt is damaged, or holds"),
        ({"metadata.jsonl": '{"objects": {"bbox": []}}'}, "metadata.jsonl is damaged, or holds"),
        ({"a.csv": 'image,label\np.png,"[{""rectanglelabels"": []}]"'}, "in another format"),
        ({"a.json": one_box(image_id=3)}, "annotation 1 has the image_id 3"),
        ({"cat/a.json": [{"image": "p.png", "coordinates": {"x": 1}}]}, "in another format"),
        ({"a.csv": f'{TABLE}\np.png,dog,"1,100",10.5,80,50'}, "line 2: '1,100'"),
        ({"a.csv": f"{TABLE},difficult\np.png,dog,20,10,80,50,WAHR"}, "line 2 has 'WAHR'"),
        ({"a.csv": f"{TABLE},width,height\np.png,dog,20,10,80,50,100,50"}, "drawn on 100 × 50"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(files, cause, tmp_path):
    for name, content in ({"p.png": PHOTO} | files).items():
        put(tmp_path / name, content)
    found, said = outcome(tmp_path)
    assert found is None
    assert cause in said


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", {"categories": ["cat"], "images": 2, "coordinates": [51.5, -0.1]}),
        ("README.txt", "2019, 2020, 2021, 2022, 2023"),
        ("labels.csv", "path,label,x,y\ncat/p.png,cat,1,2"),
        ("log.csv", "epoch,max_min,loss"),
        ("cat/p.txt", "A cat on some boxes"),
    ],
)
def test_harmless_files_are_not_annotations(name, content, tmp_path):
    put(tmp_path / "labels/pets/cat/p.png", PHOTO)
    put(tmp_path / "labels/pets" / name, content)
    assert annotated_photos(tmp_path / "labels/pets") is None


def test_nothing_is_taken_from_a_neighbouring_data_set_or_split(tmp_path):
    for shade, home in enumerate(["train", "v2/train", "val"]):
        put(tmp_path / home / "images/p.png", PHOTO._replace(shade=shade))
        put(tmp_path / home / "labels/p.txt", f"0 {LINE}")
    put(tmp_path / "other.yaml", "path: v2\nnames: [car]")
    description = put(tmp_path / "v2/data.yaml", "train: ../train/images\nnames: [dog]")
    assert outcome(description) == ({(1, "dog", *BOX)}, "")
    assert outcome(tmp_path / "val") == ({(2, "0", *BOX)}, "")
    rows = "".join(f"\nimages/p.png,{split},20,10,80,50,{split}" for split in ("train", "val"))
    table = put(tmp_path / "a.csv", f"{TABLE},split{rows}")
    assert outcome(table) == ({(0, "train", *BOX), (2, "val", *BOX)}, "")


def test_a_table_in_another_encoding_is_not_passed_over(tmp_path):
    put(tmp_path / "cat/p.png", PHOTO)
    (tmp_path / "a.csv").write_text(f"{TABLE}\ncat/p.png,café,20,10,80,50", "cp1252")
    assert "a.csv is not UTF-8" in outcome(tmp_path)[1]
    (tmp_path / "a.csv").rename(tmp_path / "a.json")
    with pytest.warns(UserWarning, match="a.json is damaged"):
        assert annotated_photos(tmp_path) is None


def test_folders_of_splits_are_not_categories(tmp_path):
    for name in "train/cat", "train/dog", "valid/cat":
        put(tmp_path / name / "p.png", PHOTO)
    assert labelled_photos(tmp_path).labels == ["cat", "dog", "cat"]
    (tmp_path / "valid").rename(tmp_path / "bus")
    assert labelled_photos(tmp_path).labels == ["bus", "train", "train"]


def test_a_ditto_mark_does_not_swallow_a_row(tmp_path):
    for name in "abc":
        put(tmp_path / f"{name}.png", PHOTO)
    put(tmp_path / "a.csv", 'path;label;note\na.png;x;old\nb.png;x;"\nc.png;y;"\n')
    with pytest.raises(ValueError, match="line 3 has a cell that swallows"):
        labelled_photos(tmp_path / "a.csv")
