"""The adapter for Pillow. An image is a plain object, but for the core that holds its pixels in C."""

from typing import Any

from PIL import Image

from resumable.adapter import Adapter

_CORE = type(Image.new("L", (1, 1)).im)


def _around(core: Any) -> Image.Image:
    """An image over the same pixels. This is the one use of Pillow's private parts."""
    return Image.Image()._new(core)


def _palette(core: Any) -> list[Any] | None:
    if core.mode not in ("P", "PA"):
        return None
    mode = core.getpalettemode()
    return [mode, core.getpalette(mode, mode)]


class PillowAdapter(Adapter):
    name = "PIL"

    def reduce(self, value: Any) -> Any | None:
        if type(value) is not _CORE:
            return None
        image = _around(value)
        return ["pixels", image.mode, list(image.size), image.tobytes(), _palette(value)]

    def rebuild(self, data: Any) -> Any:
        match data:
            case ["pixels", str(mode), [int(width), int(height)], bytes(pixels), palette]:
                if width * height > 8 * len(pixels):  # before any memory is taken for it
                    raise ValueError("an image has too few bytes for its size")
                core = Image.frombytes(mode, (width, height), pixels).im
                if palette is not None:
                    core.putpalette(palette[0], palette[0], palette[1])
                return core
        raise ValueError("unknown Pillow value")

    def refill(self, value: Any, data: Any) -> bool:
        """A drawing object holds the core too, so that must stay the same object."""
        made = self.rebuild(data)
        if type(value) is not _CORE or (value.mode, value.size) != (made.mode, made.size) or data[-1] is not None:
            return False
        value.paste(made, (0, 0, *made.size))
        return True
