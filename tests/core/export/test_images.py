"""The model card's code prepares an image as training did."""

from jinja2 import Template
from PIL import Image, ImageOps

from core.data.images import pictures
from core.export.images import ASKING_WITH_IMAGE
from tests.support.images import drawn


def test_the_cards_code_gives_the_pixels_of_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture = drawn("red", (96, 64)).convert("RGBA")
    picture.paste((0, 0, 0, 0), (0, 40, 96, 64))
    picture.save("image.png")
    code = ASKING_WITH_IMAGE[ASKING_WITH_IMAGE.index("image = ") : ASKING_WITH_IMAGE.index("parts")]
    names = {"Image": Image, "ImageOps": ImageOps}
    exec(Template(code).render(spec={"data": {"max_image_side": 48}}), names)
    trained_on = pictures.within(pictures.decode((tmp_path / "image.png").read_bytes()), 48)
    assert names["image"].tobytes() == trained_on.tobytes()
