"""How a script spells its loops: with `resumable.loop`, or with the stand-in for tqdm."""

from dataclasses import dataclass

from generated.draft import fill, under


@dataclass(frozen=True)
class Spelling:
    """`items` and `numbers` wrap `$source` and `range($count)`. `$options` has the loop's `save_every`, if any.

    With `naming`, the training loop's bar is the variable `bar`, and each step ends with `each_step`.
    """

    label: str
    items: str
    numbers: str
    naming: str = ""
    each_step: str = ""

    def over(self, source, name, save_every=None):
        options = f", save_every={save_every}" if save_every else ""
        if source.startswith("range("):
            count = source.removeprefix("range(").removesuffix(")")
            return fill(self.numbers, count=count, name=name, options=options)
        return fill(self.items, source=source, name=name, options=options)

    def around(self, bar, loop):
        """The code that names `bar`, and then runs `loop`."""
        naming = fill(self.naming, bar=bar)
        return under(naming, loop) if naming.endswith(":") else f"{naming}\n{loop}"


LOOP = Spelling(
    "resumable.loop",
    "resumable.loop($source, '$name'$options)",
    "resumable.loop(range($count), '$name'$options)",
)
_TQDM, _TRANGE = "tqdm($source, desc='$name', leave=False$options)", "trange($count, desc='$name'$options)"
DROP_INS = [
    Spelling("tqdm and trange", _TQDM, _TRANGE),
    Spelling("tqdm without names", "tqdm($source$options)", "tqdm(range($count)$options)"),
    Spelling("tqdm that is disabled", "tqdm($source, disable=True$options)", "trange($count, disable=True$options)"),
    Spelling("tqdm in a variable", _TQDM, _TRANGE, "bar = $bar", "bar.set_postfix(loss=value)"),
    Spelling("tqdm in a with", _TQDM, _TRANGE, "with $bar as bar:", "bar.set_description(f'loss {value:.3f}')"),
]
