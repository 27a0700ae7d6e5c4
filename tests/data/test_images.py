"""Images as people store them reach the sample as the same pixels."""

import base64
import http.server
import json
import threading
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from slimerl.config.architecture import Vision
from slimerl.config.options import DataOptions
from slimerl.data import images as reading
from slimerl.data.dumps import load_dump, save_dump
from slimerl.data.prompts import PromptSet
from slimerl.types.errors import UsageError
from tests import images, tiny
from tests.images import END, IMAGE, START, VIDEO, as_text, encoded, opened, picture

PICTURE = picture(0)


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps(tiny.PROCESSOR | tiny.PROCESSORS["preprocessor_config.json"])
    )
    tokenizer = images.tokenizer()
    reader = reading.ImageReader(Vision(START, IMAGE, END, VIDEO, (2, 1, 1), 0), tmp_path, tokenizer)

    def read(*rows, parquet=False, supervised=False, keys=None):
        path = tmp_path / ("rows.parquet" if parquet else "rows.jsonl")
        if parquet:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = DataOptions(
            prompt_data=(str(path),), apply_chat_template=True, multimodal_keys=keys or {"image": "images"}
        )
        found = PromptSet(options, tokenizer, 500, supervised, images=reader)
        return [found.sample(row) for row in range(len(rows))]

    return read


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
