"""The brush, the eraser and the polygon, compared with NumPy and pycocotools pixel for pixel."""

from base64 import b64decode
from io import BytesIO

import numpy as np
from browser import to_window_coordinates
from editing_helpers import HEIGHT, WIDTH, make_box_mask, read_video
from page_helpers import (
    click_button,
    click_pixel,
    drag_through,
    draw_rectangle,
    expect_draft,
    press_keys,
    read_canvas_pixel,
    select_row,
    wait_until_saved,
)
from PIL import Image
from playwright.sync_api import expect

from carq_cli.mask import Mask


def draw_segment(start, end, diameter):
    """Return the pixels whose centers are within the radius of a segment between pixel centers."""
    centers = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), -1) - start
    direction = np.subtract(end, start)
    fraction = np.clip(centers @ direction / max(direction @ direction, 1), 0, 1)
    return np.linalg.norm(centers - fraction[..., None] * direction, axis=-1) < diameter / 2


def read_pixels(result_directory, id):
    return read_video(result_directory).frames[0].masks[id].to_array()


def test_mask_operations_match_numpy_and_pycocotools(page):
    random = np.random.default_rng(0)
    arrays = [random.random((13, 17)) < density for density in (0.1, 0.5, 0.9, 1)]
    arrays.append(np.pad(np.ones((2, 3), bool), ((70, 1), (40, 0))))
    for array in arrays:
        other = random.random(array.shape) < 0.3
        drawn, hit, area, box, counts = page.evaluate(
            """async ([counts, otherCounts, height, width]) => {
                const { Mask } = await import("/page/masks/mask.js");
                const [mask, other] = [counts, otherCounts].map(
                    (each) => Mask.fromCounts(each, { height, width }),
                );
                const context = new OffscreenCanvas(width, height).getContext("2d");
                context.fill(mask.outline, "evenodd");
                const { data } = context.getImageData(0, 0, width, height);
                const alpha = [...data].filter((_, i) => i % 4 === 3);
                const at = (i) => ({ x: (i % width) + 0.5, y: Math.floor(i / width) + 0.5 });
                const masks = [mask.fill(other, true), mask.fill(other, false)];
                masks.push(mask, mask.cropColumns(3, 9));
                const hits = alpha.map((_, i) => mask.contains(at(i)));
                return [alpha, hits, mask.area, mask.extent.box, masks.map((m) => m.counts)];
            }""",
            [Mask.from_array(array).counts, Mask.from_array(other).counts, *array.shape],
        )
        assert drawn == (255 * array).ravel().tolist()
        assert (hit, area) == (array.ravel().tolist(), array.sum())
        assert (*box[:2], box[2] - box[0], box[3] - box[1]) == Mask.from_array(array).box
        cropped = array & np.isin(np.arange(array.shape[1]), range(3, 9))
        expected = array | other, array & ~other, array, cropped
        assert counts == [Mask.from_array(each).counts for each in expected]


def test_brush_and_eraser_change_exactly_their_pixels(page, result_directory):
    expected = read_pixels(result_directory, 2)
    select_row(page, "car 2")
    press_keys(page, "b")
    page.get_by_label("Brush size").fill("7")
    drag_through(page, (45, 35), (70, 20), (94, 46))
    expected |= draw_segment((45, 35), (70, 20), 7) | draw_segment((70, 20), (94, 46), 7)
    drag_through(page, (60, 20), (60, 40), button="right")
    expected &= ~draw_segment((60, 20), (60, 40), 7)
    drag_through(page, (20, 40))
    press_keys(page, "Control+z", "Shift+B", *["["] * 6)
    expect(page.locator("#brush-size")).to_have_text("1 px")
    drag_through(page, (41, 38))
    expected[38, 41] = False

    page.reload()
    expect_draft(page, f"{expected.sum()} pixels in frame 0")
    press_keys(page, "Shift+Enter")
    wait_until_saved(page)
    assert np.array_equal(read_pixels(result_directory, 2), expected)


def test_stroke_repaints_only_its_dirty_box_and_leaves_no_seam(page):
    def read_overlay_alpha():
        url = page.evaluate("document.getElementById('overlay').toDataURL()")
        return np.asarray(Image.open(BytesIO(b64decode(url.partition(",")[2]))), int)[..., 3]

    select_row(page, "car 2")
    press_keys(page, "b")
    page.get_by_label("Brush size").fill("3")
    page.mouse.move(*to_window_coordinates(page, 45, 35))
    page.mouse.down()
    read_canvas_pixel(page, 0, 0)
    page.evaluate(
        """() => {
            window.clips = [];
            const { rect } = CanvasRenderingContext2D.prototype;
            CanvasRenderingContext2D.prototype.rect = function (x, y, width, height) {
                const { canvas } = this;
                clips.push([canvas.id, width * height / canvas.width / canvas.height]);
                rect.call(this, x, y, width, height);
            };
        }"""
    )
    for x in range(48, 66, 3):
        page.mouse.move(*to_window_coordinates(page, x, 35))
        assert read_canvas_pixel(page, x, 35, "overlay")[3] > 0
    clips = page.evaluate("clips")
    assert {id for id, _ in clips} == {"overlay"}
    assert max(fraction for _, fraction in clips) < 0.01
    incremental = read_overlay_alpha()
    page.mouse.up()
    read_canvas_pixel(page, 0, 0)
    assert np.abs(read_overlay_alpha() - incremental).max() <= 8  # of 255, for antialiasing


def test_polygons_add_and_remove_pixels_and_their_vertices_move(page, result_directory):
    press_keys(page, "p")
    draw_rectangle(page, 60, 20, 70, 40)
    expect_draft(page, "200 pixels in frame 0")
    draw_rectangle(page, 63, 24, 67, 28, "right")
    expect_draft(page, "184 pixels in frame 0")
    drag_through(page, (69.5, 19.5), (75.5, 19.5))
    drag_through(page, (69.5, 39.5), (75.5, 39.5))
    page.keyboard.type("sign")
    press_keys(page, "Shift+Enter")
    wait_until_saved(page)
    expected = make_box_mask(60, 20, 16, 20).to_array() & ~make_box_mask(63, 24, 4, 4).to_array()
    assert np.array_equal(read_pixels(result_directory, 5), expected)


def test_click_after_painting_keeps_the_painted_pixels(page):
    press_keys(page, "p")
    draw_rectangle(page, 70, 10, 80, 15)
    click_button(page, "Select, click and box")
    click_pixel(page, 85, 15)
    expect_draft(page, "150 pixels in frame 0")


def test_small_object_and_the_object_beneath_it_both_stay(page, result_directory):
    def save_frame():
        press_keys(page, "Shift+Enter")
        wait_until_saved(page)
        return {id: m.area for id, m in read_video(result_directory).frames[0].masks.items()}

    select_row(page, "car 2")
    press_keys(page, "c", "Escape", "p")
    draw_rectangle(page, 42, 32, 48, 38)
    page.keyboard.type("helmet")
    assert save_frame() == {1: 100, 2: 64, 5: 36}

    select_row(page, "car 2")
    draw_rectangle(page, 38, 28, 52, 42)
    assert save_frame() == {1: 100, 2: 160, 5: 36}

    press_keys(page, "PageUp")
    wait_until_saved(page)
    assert 5 not in read_video(result_directory).frames[0].masks
    press_keys(page, "PageDown")
    wait_until_saved(page)
    assert read_video(result_directory).frames[0].masks[5] == make_box_mask(42, 32, 6, 6)
