import io
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from groupwise import InputError
from groupwise.data import images
from groupwise.services.planning.preflight import prepare
from tests.support.tiny import make_config
from tests.support.vision import make_vision_task, prompts


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    return make_vision_task(tmp_path_factory.mktemp("vision"))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_paths_bytes_and_datasets_images_give_the_same_prompt(configure, tmp_path):
    path = Path(configure().model.name, "0.png")
    columns = {"prompt": ["What?"]}
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    datasets.Dataset.from_dict({"prompt": [parts], "image": [[Image.open(path)]]}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"\ufeffPrompt;Image \r\nWhat?; {path}\r\n")
    sources = [
        datasets.Dataset.from_dict(columns | {"image": [path.read_bytes()]}),
        datasets.Dataset.from_dict(columns | {"image": [Image.open(path)]}),
        *(str(tmp_path / name) for name in ("a.parquet", "a.csv")),
    ]
    expected = prompts(configure())[0]
    for source in sources:
        [prompt] = prompts(configure(data={"train": source}))
        assert prompt.text == expected.text
        assert list(map(images.decode, prompt.images)) == [images.decode(path.read_bytes())]


def test_rewards_get_a_path_that_they_can_open(configure, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "~a.png")
    (tmp_path / "data.csv").write_text("prompt,image\nWhat?, ~a.png\n")
    [prompt] = prompts(configure(data={"train": str(tmp_path / "data.csv")}))
    assert prompt.columns["image"] == str(tmp_path / "~a.png")


def test_images_are_decoded_as_a_viewer_shows_them():
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that is held upright saves it
    assert images.decode(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=exif)).size == (2, 4)
    assert images.decode(encoded(Image.new("RGBA", (1, 1)))).getpixel((0, 0)) == (255, 255, 255)
    assert images.decode(encoded(Image.fromarray(np.array([[2**15]], np.uint16)))).getpixel((0, 0)) == (128,) * 3


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("absent.png", "cannot read the image .*absent.png: No such file"),
        ("data.jsonl", "is no PNG"),
        ("huge.png", "over the limit of 50,000,000 pixels"),
        ("https://example.invalid/a.png", "not downloaded"),
        (7, "an image is a path"),
        (["a.png"] * 17, "the limit is 16"),
    ],
)
def test_image_that_cannot_be_used_is_reported_with_its_row(configure, tmp_path, cell, message):
    Image.new("1", (8000, 8000)).save(tmp_path / "huge.png")
    rows = [{"prompt": "No image."}, {"prompt": "What?", "image": cell}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=f"data.jsonl line 2: .*{message}"):
        prepare(configure(data={"train": str(tmp_path / "data.jsonl")}))


def test_settings_under_which_the_model_would_not_see_the_images_are_refused(configure, models):
    row = {"prompt": "What?", "image": f"{configure().model.name}/1.png"}
    for config, message in (
        (configure(data={"image_column": None}), "set data.image_column"),
        (configure(data={"image_column": "imag"}), "did you mean 'image'"),
        (configure(data={"train": [row], "max_prompt_tokens": 18}), "row 0: with its images the prompt has 22 tokens"),
        (configure(data={"train": [row | {"prompt": "<|image_pad|>"}]}), "places for 2 images, and the row has 1"),
        (configure(model={"processor_kwargs": {"sise": 1}}), "no setting of the processor"),
        (make_config(models(), data=dict(configure().data), rewards=["format"]), "need a model of the type"),
    ):
        with pytest.raises(InputError, match=message):
            prepare(config)
