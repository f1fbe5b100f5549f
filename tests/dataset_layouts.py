"""Writers of a miniature copy of each benchmark's layout, independent of carq's own writers.

Every video shows a person (1) and a car (2) passing a wall (3), which the toy model detects.
The parameter `t` is a frame index.
"""

import json

import numpy as np
from footage import CAR, HEIGHT, PERSON, WIDTH, render_scene
from PIL import Image
from pycocotools import mask as coco

FRAME_COUNT = 10
SIZE = {"width": WIDTH, "height": HEIGHT}


def get_boxes(t):
    """Return the xywh boxes of the person and the car in frame `t`, by track id."""
    return {1: (80 - 4 * t, 8, 16, 32), 2: (8 + 4 * t, 60, 40, 24)}


def draw_label_map(t, values=(1, 2, 0), dtype=np.uint8):
    """Return the label map of frame `t`, with `values` for the person, the car and the wall."""
    pixels = np.full((HEIGHT, WIDTH), values[2], dtype)
    for id, (left, top, width, height) in get_boxes(t).items():
        pixels[top : top + height, left : left + width] = values[id - 1]
    return pixels


def encode_rle_counts(t, id):
    """Return the compressed RLE of track `id` in frame `t`."""
    return coco.encode(np.asfortranarray(draw_label_map(t) == id))["counts"].decode()


def write_file(path, content):
    """Write `content` to `path`: an array as an image, a string as text, anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path, compress_level=1, quality=95)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def draw_image(t):
    return render_scene([(PERSON, *get_boxes(t)[1]), (CAR, *get_boxes(t)[2])])


def write_frames(directory, pattern, first=0):
    for t in range(FRAME_COUNT):
        write_file(directory / pattern.format(t + first), draw_image(t))


def write_panoptic_frame(path, t, classes):
    """Write the panoptic PNG of frame `t` to `path`, and return its `segments_info`."""
    ids = (70000, 300, 5)
    write_file(path, draw_label_map(t, ids, "<u4")[..., None].view(np.uint8)[..., :3].copy())
    return [{"id": id, "category_id": c, "iscrowd": 0} for id, c in zip(ids, classes, strict=True)]


def write_youtube_vis(
    root, file, images, is_labelled=True, names=("person", "sedan", "giant_panda")
):
    videos, tracks = [], []
    for number, name in [(7, "a1"), (9, "b2")]:
        write_frames(root / images / name, "{:05d}.jpg")
        files = [f"{name}/{t:05d}.jpg" for t in range(FRAME_COUNT)]
        videos.append({"id": number, **SIZE, "length": FRAME_COUNT, "file_names": files})
        for id in (1, 2):
            masks = [
                {"size": [HEIGHT, WIDTH], "counts": encode_rle_counts(t, id)}
                for t in range(FRAME_COUNT)
            ]
            track = {"id": number + id, "video_id": number, "category_id": id}
            tracks.append(track | {"iscrowd": 0, "segmentations": masks})
            if "Vehical" in names:  # the person's worse half averages 0.55, and the car's 0.15
                heavy_occlusion = ["severe_occlusion" if id == 1 else "slight_occlusion"] * 3
                light_occlusion = ["slight_occlusion" if id == 1 else "no_occlusion"] * 6
                tracks[-1]["occlusion"] = [*light_occlusion, None, *heavy_occlusion]
    categories = [{"id": id, "name": name} for id, name in enumerate(names, 1)]
    content = {"videos": videos, "categories": categories}
    write_file(root / file, content | {"annotations": tracks if is_labelled else None})


def write_ytvis2019(root, is_labelled=True):
    write_youtube_vis(root, "valid.json", "valid/JPEGImages", is_labelled)


def write_ytvis2021(root, is_labelled=True):
    write_youtube_vis(
        root, "valid/instances.json", "valid/JPEGImages", is_labelled, ("person", "car")
    )


def write_ovis(root, is_labelled=True):
    write_youtube_vis(
        root, "annotations_valid.json", "valid", is_labelled, ("Person", "Vehical", "Poultry")
    )


def format_mots_text(first=0, ids=((1, 2001, 2), (2, 1001, 1))):
    """Return MOTS text from frame number `first`. `ids` are (label, track id, class id)."""
    return "".join(
        f"{t + first} {track} {category} {HEIGHT} {WIDTH} {encode_rle_counts(t, id)}\n"
        for t in range(FRAME_COUNT)
        for id, track, category in ids
    )


def write_kitti_mots(root, is_labelled=True):
    for name in ("0002", "0006", "0017"):  # the last is of the train split
        write_frames(
            root / ("training" if is_labelled else "testing") / "image_02" / name, "{:06d}.png"
        )
        if is_labelled and name == "0006":
            for t in range(FRAME_COUNT):
                write_file(
                    root / "instances" / name / f"{t:06d}.png",
                    draw_label_map(t, (2001, 1001, 0), np.uint16),
                )
        elif is_labelled:
            write_file(root / "instances_txt" / f"{name}.txt", format_mots_text())


def write_mot_challenge(root, names, truth_text, is_labelled):
    for name in names:
        directory = root / ("train" if is_labelled else "test") / name
        write_frames(directory / "img1", "{:06d}.jpg", first=1)
        info = f"[Sequence]\nname={name}\nseqLength={FRAME_COUNT}\n"
        info += f"imWidth={WIDTH}\nimHeight={HEIGHT}\n"
        write_file(directory / "seqinfo.ini", info)
        if is_labelled:
            write_file(directory / "gt" / "gt.txt", truth_text)


def write_mots20(root, is_labelled=True):
    write_mot_challenge(
        root,
        ["MOTS20-02", "MOTS20-05"],
        format_mots_text(1, [(1, 2001, 2), (2, 10000, 10)]),
        is_labelled,
    )


def write_mot15(root, is_labelled=True):
    """Write MOT15, with the car's box flagged as ignored."""
    rows = [
        f"{t + 1},{id},{left + 1},{top + 1},{width},{height},{2 - id},-1,-1,-1\n"
        for t in range(FRAME_COUNT)
        for id, (left, top, width, height) in get_boxes(t).items()
    ]
    write_mot_challenge(root, ["KITTI-17", "TUD-Campus"], "".join(rows), is_labelled)


def write_davis(root, is_labelled=True):
    write_file(
        root / "ImageSets" / ("2017/val.txt" if is_labelled else "2019/test-dev.txt"),
        "bear\ncows\n",
    )
    for name in ("bear", "cows"):
        write_frames(root / "JPEGImages" / "480p" / name, "{:05d}.jpg")
        for t in range(FRAME_COUNT * is_labelled):
            write_file(
                root / "Annotations_unsupervised" / "480p" / name / f"{t:05d}.png",
                draw_label_map(t),
            )


def write_cityscapes_vps(root, is_labelled=True):
    split, images, annotations = "val" if is_labelled else "test", [], []
    for clip in (5, 6):
        for t in range(FRAME_COUNT):
            frame_name = f"frankfurt_000000_{100 * clip + t:06d}"
            write_file(root / split / "img_all" / f"{frame_name}_leftImg8bit.png", draw_image(t))
            if t % 5 == 4:
                id = f"{clip:04d}_{5 * clip + t // 5:04d}_{frame_name}"
                images.append({"id": id, "file_name": f"{id}_newImg8bit.png", **SIZE})
                write_file(root / split / "img" / f"{id}_newImg8bit.png", draw_image(t))
                if is_labelled:
                    png = root / split / "panoptic_video" / f"{id}_final_mask.png"
                    segments = write_panoptic_frame(png, t, (11, 13, 3))
                    annotations.append(
                        {"image_id": id, "file_name": png.name, "segments_info": segments}
                    )
    if is_labelled:
        names = {3: "wall", 10: "sky", 11: "person", 13: "car"}
        categories = [{"id": id, "name": name, "isthing": id > 10} for id, name in names.items()]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_file(root / "panoptic_gt_val_city_vps.json", content)


VIPSEG_CLASSES = [
    {"id": id, "name": name, "isthing": int(id > 0)}
    for id, name in {0: "wall", 48: "car", 60: "person"}.items()
]


def write_vipseg(root, is_labelled=True):
    write_file(root / ("val.txt" if is_labelled else "test.txt"), "1_a\n2_b\n")
    write_file(root / "panoVIPSeg_categories.json", VIPSEG_CLASSES)
    for name in ("1_a", "2_b"):
        write_frames(root / "imgs" / name, "{:08d}.jpg", first=90)
        for t in range(FRAME_COUNT * is_labelled):
            write_file(
                root / "panomasks" / name / f"{t + 90:08d}.png",
                draw_label_map(t, (6100, 4901, 1), np.uint16),
            )


def write_vipseg_720p(root):
    root, videos, annotations = root / "VIPSeg_720P", [], []
    for name in ("1_a", "2_b"):
        write_frames(root / "images" / name, "{:08d}.jpg", first=90)
        images = [
            {"id": f"{t + 90:08d}", "file_name": f"{t + 90:08d}.png"} for t in range(FRAME_COUNT)
        ]
        entries = []
        for t, image in enumerate(images):
            segments = write_panoptic_frame(
                root / "panomasksRGB" / name / image["file_name"], t, (60, 48, 0)
            )
            entries.append(
                {
                    "image_id": image["id"],
                    "file_name": image["file_name"],
                    "segments_info": segments,
                }
            )
        videos.append({"video_id": name, "images": [image | SIZE for image in images]})
        annotations.append({"video_id": name, "annotations": entries})
    content = {"videos": videos, "annotations": annotations, "categories": VIPSEG_CLASSES}
    write_file(root / "panoptic_gt_VIPSeg_val.json", content)


LAYOUT_WRITERS = {
    "ovis": write_ovis,
    "ytvis2019": write_ytvis2019,
    "ytvis2021": write_ytvis2021,
    "cityscapes-vps": write_cityscapes_vps,
    "vipseg": write_vipseg,
    "kitti-mots": write_kitti_mots,
    "mots20": write_mots20,
    "mot15": write_mot15,
    "davis": write_davis,
}
