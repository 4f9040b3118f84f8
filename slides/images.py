"""A figure as an image for a slide: with large text, and without the notes underneath."""

import base64
import html
import io
from collections.abc import Callable, Sequence

from matplotlib.text import Text
from PIL import Image, ImageOps

from ddplab._display.figures import canvas
from ddplab._display.figures.canvas import Picture

_SHOWN_DPI = 120  # A figure's ten inches are then the 1,200 px between a slide's margins.
_STORED_DPI = 180  # for a projector with 1,920 pixels
_POINTS = 14.5  # just over 24 px

Drawing = Callable[[], Picture]


def still(draw: Drawing, *, has_title: bool = False) -> str:
    """The figure's title describes the image, even if it gives way to the slide's heading."""
    figure = _enlarged(draw, has_title)
    pixels, file = _pixels(figure), io.BytesIO()
    pixels = pixels.crop(_rows_in_use(pixels))
    pixels.quantize().save(file, "PNG", optimize=True)
    return _tag("png", file.getvalue(), figure.get_suptitle(), [figure])


def animation(frames: Sequence[tuple[Drawing, int]], description: str) -> str:
    """Each frame comes with its milliseconds."""
    figures = [_enlarged(draw, has_title=True) for draw, _ in frames]
    images, file = list(map(_pixels, figures)), io.BytesIO()
    first, *rest = (image.crop(_rows_in_use(images[0])) for image in images)
    durations = [milliseconds for _, milliseconds in frames]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return _tag("gif", file.getvalue(), description, figures)


def _enlarged(draw: Drawing, has_title: bool) -> Picture:
    with canvas.no_text_under(_POINTS):
        figure = draw()
    for axes in figure.axes:
        axes.tick_params(labelsize=_POINTS)
    for text in figure.findobj(Text):
        text.set_fontsize(max(text.get_fontsize(), _POINTS))
        is_title = text in figure.texts and text.get_text() == figure.get_suptitle()
        if text.get_gid() == canvas.NOTE or (is_title and not has_title):
            text.set_visible(False)
    return figure


def _pixels(figure: Picture) -> Image.Image:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_STORED_DPI, facecolor="white")
    return Image.open(file).convert("RGB")


def _rows_in_use(image: Image.Image) -> tuple[int, int, int, int]:
    _, top, _, bottom = ImageOps.invert(image).getbbox()
    return 0, max(top - 4, 0), image.width, min(bottom + 4, image.height)


def _tag(kind: str, data: bytes, description: str, figures: list[Picture]) -> str:
    """It says how large its smallest text is, as a share of its width, for the browser test."""
    texts = [text for figure in figures for text in figure.findobj(Text) if text.get_visible()]
    inches = figures[0].get_figwidth()
    smallest = min(text.get_fontsize() for text in texts if text.get_text()) / 72 / inches
    return (
        f'<img src="data:image/{kind};base64,{base64.b64encode(data).decode()}" '
        f'alt="{html.escape(" ".join(description.split()))}" width="{inches * _SHOWN_DPI:.0f}" '
        f'data-smallest-text="{smallest:.5f}">'
    )
