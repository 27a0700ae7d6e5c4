"""Images as people store them reach the sample as the same pixels."""

import asyncio
import base64
import http.server
import json
import threading
from functools import partial

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import slimerl
from slimerl.config.model_parts import Vision
from slimerl.config.options import DataOptions
from slimerl.data import image_files
from slimerl.data import images as reading
from slimerl.data.dumps import load_dump, save_dump
from slimerl.data.prompts import Prompts
from slimerl.data.source import PromptSource
from slimerl.types.errors import UsageError
from testkit import images, tiny
from testkit.images import END, IMAGE, START, VIDEO, as_text, encoded, opened, picture
from testkit.stack import in_a_loop, running, until

PICTURE = picture(0)


@pytest.fixture
def prompt_set(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps(tiny.PROCESSOR | tiny.PROCESSORS["preprocessor_config.json"])
    )
    tokenizer = images.tokenizer()
    vision = Vision(START, IMAGE, END, VIDEO, (2, 1, 1), parameters=0, blocks=0, width=0, units=0)
    reader = reading.ImageReader(vision, tmp_path, tokenizer)

    def read(*rows, parquet=False, supervised=False, keys=None, limit=500):
        path = tmp_path / ("rows.parquet" if parquet else "rows.jsonl")
        if parquet:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = DataOptions(
            prompt_data=(str(path),), apply_chat_template=True, multimodal_keys=keys or {"image": "images"}
        )
        return Prompts(options, tokenizer, limit, supervised, images=reader)

    return read


@pytest.fixture
def prompts(prompt_set):
    def read(*rows, **options):
        found = prompt_set(*rows, **options)
        return [found.sample(row) for row in range(len(rows))]

    return read


@pytest.fixture
def server(monkeypatch):
    """Serves `picture`. A test may set `status(path)`, which chooses each reply's status and may block."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(image_files, "FIRST_BACK_OFF", 0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            status = served.status(self.path)
            if status == "closed":
                return
            content = encoded(served.picture)
            self.send_response(200 if status == "cut" else status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:50] if status == "cut" else content)

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as served:
        served.url = f"http://127.0.0.1:{served.server_port}"
        served.requests = []
        served.picture = PICTURE
        served.status = lambda path: 200
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_every_form_gives_the_same_sample(prompts, tmp_path):
    PICTURE.save(path := tmp_path / "a picture.png")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a%20picture.png"
        forms = [
            str(path),
            f"file://{path}",
            url,
            as_text(PICTURE),
            f"data:image/png;base64,{as_text(PICTURE)}",
        ]
        rows = [{"input": "a<image>b", "images": [form]} for form in (*forms, {"image": str(path)})]
        parts = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]
        samples = prompts(*rows, {"input": [{"role": "user", "content": parts}], "images": str(path)})
    samples += prompts(
        {"input": "a<image>b", "images": [{"bytes": encoded(PICTURE), "path": "gone.png"}]}, parquet=True
    )
    a, b = tiny.tokenizer().encode("ab", add_special_tokens=False)
    for sample in samples:
        assert sample.tokens == [1, 3, a, START, *[IMAGE] * 6, END, b, 2, 4]
        assert [(x["start"], x["rows"], x["columns"]) for x in sample.images] == [(4, 3, 2)]
        assert opened(sample.images[0]).tobytes() == PICTURE.tobytes()


def test_a_photo_is_turned_upright_made_opaque_and_resized(prompts):
    (turned := Image.Exif())[0x0112] = 6
    items = [
        base64.b64encode(encoded(picture(0, (16, 32)), "JPEG", exif=turned)).decode(),
        as_text(Image.new("RGBA", (8, 8))),
        as_text(picture(0, (200, 100))),
        {"image": as_text(picture(0, (200, 100))), "max_pixels": 600},
    ]
    (sample,) = prompts({"input": "<image>" * 4, "images": items})
    assert [opened(each).size for each in sample.images] == [(32, 16), (8, 8), (88, 40), (32, 16)]
    assert opened(sample.images[1]).getpixel((0, 0)) == (255, 255, 255)
    assert [each["start"] for each in sample.images] == [3, 13, 16, 73]


def test_an_image_in_a_later_turn_of_a_conversation_has_no_loss(prompts):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["a", "b", "<image>", "c"], strict=True)
    ]
    (sample,) = prompts({"input": turns, "images": [as_text(PICTURE)]}, supervised=True)
    response = zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True)
    assert tiny.tokenizer().decode([token for token, bit in response if bit]) == "b<eos>c<eos>"
    assert sample.tokens.count(IMAGE) == 6


@pytest.mark.parametrize(
    ("text", "items", "message"),
    [
        ("<image><image>", [as_text(PICTURE)], "has 2 <image>, but 'images' holds 1"),
        ("<image>", None, "has 1 <image>, but 'images' holds 0"),
        ("<image>", ["absent.png"], "absent.png does not exist"),
        ("<image>", [7], "must be a path"),
        ("<image>", [as_text(PICTURE)[:100]], "cannot use its image: .*truncated"),
        ("<image>", [__file__], "cannot use its image: cannot identify"),
        (
            "<image>",
            [as_text(Image.new("1", (9000, 9000)))],
            "9000 x 9000 pixels, and the limit is 64,000,000",
        ),
        ("<image><|image_pad|>", [as_text(PICTURE)], "image token 2 times for 1 image"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_by_its_row(prompts, text, items, message):
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        prompts({"input": "text alone"}, {"input": text, "images": items})


def test_only_images_are_taken(prompts):
    with pytest.raises(UsageError, match="takes only images"):
        prompts({"input": "a"}, keys={"video": "videos"})


def test_a_dump_holds_a_groups_image_once(prompts, tmp_path):
    (sample,) = prompts({"input": "<image>", "images": [as_text(picture(0, (64, 64)))]})
    save_dump(str(path := tmp_path / "dump.pt"), 0, [sample.copy() for _ in range(8)])
    assert path.stat().st_size < 2 * len(sample.images[0]["png"])
    assert [each.images for each in load_dump(path)] == [sample.images] * 8


RAMP = np.tile(np.linspace(0, 1, 64), (8, 1))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ((RAMP * 65535).astype(np.uint16), "PNG"),
        ((RAMP * 65535).astype(">u2"), "TIFF"),
        ((RAMP * 65535).astype(np.int32), "TIFF"),
        ((RAMP * 2e9).astype(np.int32), "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        ((RAMP * 255).astype(np.float32), "TIFF"),
        ((RAMP * 2 - 1).astype(np.float32), "TIFF"),
    ],
    ids=[
        "16 bits",
        "big-endian",
        "16 in 32 bits",
        "32 bits",
        "floats to 1",
        "floats to 255",
        "signed floats",
    ],
)
def test_a_deep_image_is_scaled_to_8_bits(prompts, values, kind):
    content = encoded(Image.fromarray(values), kind)
    (sample,) = prompts({"input": "<image>", "images": [content]}, parquet=True)
    seen = np.asarray(opened(sample.images[0]))
    assert np.abs(seen - 255 * RAMP[..., None]).max() < 0.51


def test_a_dark_deep_image_stays_dark_and_its_transparent_level_is_white():
    values = np.array([[2570, 0]], np.uint16)
    seen = image_files.decode(encoded(Image.fromarray(values), transparency=0))
    assert np.asarray(seen).tolist() == [[[10] * 3, [255] * 3]]


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize(
    "part",
    [{"index": 0, "text": None, "type": "image"}, {"type": "image", "text": "", "image": None}],
)
def test_an_image_part_may_have_more_keys(prompts, part, parquet):
    content = [part, {"index": None, "text": "Why?", "type": "text"}]
    row = {"input": [{"role": "user", "content": content}], "images": [as_text(PICTURE)]}
    assert prompts(row, parquet=parquet) == prompts(row | {"input": "<image>Why?"})


def test_a_parts_index_chooses_its_image(prompts):
    items = [as_text(picture(0)), as_text(picture(1))]
    content = [{"type": "image", "index": 1}, {"type": "image", "index": 0}]
    indexed = prompts({"input": [{"role": "user", "content": content}], "images": items})
    assert indexed == prompts({"input": "<image><image>", "images": items[::-1]})


def test_a_part_that_holds_an_image_is_not_read_as_the_columns(prompts):
    content = [{"type": "image_url", "image_url": {"url": "other.png"}}]
    with pytest.raises(UsageError, match="holds its own image"):
        prompts({"input": [{"role": "user", "content": content}], "images": [as_text(PICTURE)]})


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"input": "<image>Find the angle.", "images": ["a.png"]},
        {"input": "Find the angle.", "image": {"path": "a.JPG"}},
        {"input": [{"role": "user", "content": [{"type": "image"}]}], "images": ["a.png"]},
        {"input": "<video>What moves?", "videos": ["a.mp4"]},
    ],
    ids=["placeholder", "column alone", "part", "video"],
)
def test_images_that_would_go_unread_are_refused(write, load, row, name):
    with pytest.raises(UsageError, match=r"(line|row) 1: .*--multimodal-keys"):
        load(write([row], name))


def test_text_that_only_speaks_of_images_is_taken(write, load):
    rows = [
        {"input": "What does <image> do in SVG?", "id": "7"},
        {"input": "Fix the bug.", "image": "python:3.12"},
        {"input": "Add.", "images": []},
    ]
    assert len(load(write(rows))) == 3


def test_a_set_with_no_reader_of_images_is_refused(write, load):
    path = write([{"input": "<image>", "images": [as_text(PICTURE)]}])
    with pytest.raises(UsageError, match="would not see"):
        load(path, multimodal_keys={"image": "images"})


def test_a_dry_run_refuses_unread_images_unless_the_text_alone_is_asked_for(write, tmp_path):
    model = tiny.config_only(tmp_path / "model", "qwen3_5")
    path = write([{"input": "<image>Find the angle.", "images": ["a.png"]}])
    flags = f"--hf-checkpoint {model} --prompt-data {path} --rm-type random --dry-run --num-rollout 1"
    words = f"{flags} --rollout-batch-size 2 --n-samples-per-prompt 2".split()
    with pytest.raises(UsageError, match=r"images in 'images'\. Give --multimodal-keys"):
        slimerl.train(words)
    evaluated = f"--eval-prompt-data held {path} --eval-interval 1".split()
    slimerl.train([*words, *evaluated, "--multimodal-keys", "{}"])


@pytest.mark.parametrize("failure", [503, 429, "closed", "cut"])
def test_a_download_that_fails_once_is_tried_again(prompt_set, server, failure):
    server.status = lambda path: failure if len(server.requests) == 1 else 200
    found = prompt_set({"input": "<image>", "images": [f"{server.url}/a.png"]})
    assert len(server.requests) == 2
    assert opened(found.sample(0).images[0]).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(("status", "tries"), [(404, 1), (503, image_files.TRIES)])
def test_a_download_that_keeps_failing_names_its_row(prompt_set, server, status, tries):
    server.status = lambda path: status
    with pytest.raises(UsageError, match=f"line 1: cannot use its image: HTTP Error {status}"):
        prompt_set({"input": "<image>", "images": [f"{server.url}/a.png"]})
    assert len(server.requests) == tries


@in_a_loop
async def test_slow_downloads_overlap_and_leave_the_event_loop_free(prompt_set, server):
    rows = [{"input": f"<image>{row}", "images": [f"{server.url}/{row}"]} for row in range(16)]
    source = PromptSource(prompt_set(*rows), DataOptions(), 1)
    server.requests.clear()
    released = threading.Event()
    server.status = lambda path: 200 if released.wait(30) else 404
    waiting = asyncio.ensure_future(source.wait_for_images(16))
    await until(lambda: len(server.requests) == 16)
    assert not waiting.done()
    released.set()
    await waiting
    assert [len(group[0].images) for group in source.get_samples(16)] == [1] * 16
    assert len(server.requests) == 16


@in_a_loop
async def test_reading_ahead_changes_no_draw(prompt_set):
    sizes = [(64, 64) if row % 3 == 1 else (16, 24) for row in range(7)]
    rows = [{"input": "<image>", "images": [as_text(picture(row, size))]} for row, size in enumerate(sizes)]
    options = DataOptions(rollout_shuffle=True)
    ahead = PromptSource(prompt_set(*rows, limit=30), options, 1)
    drawn = []
    for _ in range(4):
        await ahead.wait_for_images(3)
        drawn += [group[0].images for group in ahead.get_samples(3)]
    prompts = prompt_set(*rows, limit=30)
    one_by_one = PromptSource(prompts, options, 1)
    assert drawn == [one_by_one.next_prompt().images for _ in range(12)]
    assert prompts.dropped == 2


@pytest.mark.parametrize("work", ["rollout", "mixed rollout", "evaluation"])
@in_a_loop
async def test_a_run_goes_on_while_its_images_download(server, write, tmp_path, work):
    server.picture = picture(0, (8, 8))  # of one token, since a scripted engine expands no image
    ids = {"vision_start": START, "image": IMAGE, "vision_end": END, "video": VIDEO}
    model = tiny.config_only(tmp_path / "model", "qwen3_5", vocab_size=VIDEO + 1)
    tiny.edit_config(model, **{f"{name}_token_id": value for name, value in ids.items()})
    images.tokenizer().save_pretrained(model)
    processor = tiny.PROCESSOR | tiny.PROCESSORS["preprocessor_config.json"]
    (model / "preprocessor_config.json").write_text(json.dumps(processor))
    rows = [{"input": "<image>", "label": row, "images": [f"{server.url}/{row}"]} for row in range(16)]
    path = write(rows, "prompts.jsonl")
    flags = """--multimodal-keys '{"image": "images"}' --rollout-batch-size 16"""
    if work == "mixed rollout":
        sets = {"datasets": {"a": {"path": f"{path}@[:8]"}, "b": {"path": f"{path}@[8:]"}}}
        flags += f" --data-config {write(json.dumps(sets).encode(), 'sets.yaml')}"
    if work == "evaluation":
        flags += f" --eval-prompt-data held {path} --eval-interval 1"

    async with running(tmp_path, flags) as run:
        server.requests.clear()
        released = threading.Event()  # by the event loop, so a loop that stands still gets a 404
        server.status = lambda path: 200 if released.wait(20) else 404
        task = asyncio.ensure_future(
            run.manager.evaluate() if work == "evaluation" else run.manager.sample(0)
        )
        await until(lambda: len(server.requests) == 16 or task.done())
        released.set()
        await task
    assert sorted(server.requests) == sorted(f"/{row}" for row in range(16))
    assert len(run.engine.generations) >= 16
