"""A trainer's code while the idioms add to it."""

from dataclasses import dataclass, field
from string import Template
from textwrap import dedent, indent


def fill(template, **values):
    return Template(dedent(template).strip()).safe_substitute(values)


def under(header, *blocks):
    return header + "\n" + indent("\n".join(filter(None, blocks)) or "pass", "    ")


def counting_generator(name, label):
    """The source of a generator that hands items on, and then records how many there were."""
    template = """
        def $name(items):
            count = 0
            for item in items:
                yield item
                count += 1
            record('$label', count)
        """
    return fill(template, name=name, label=label)


@dataclass
class Draft:
    """Each list holds blocks of code. Those inside the loops may read `epoch`, `step` and the float `value`."""

    epochs: int
    steps: int  # in one epoch
    is_one_loop: bool
    is_unchanged: bool = False
    labels: list[str] = field(default_factory=list)
    global_names: set[str] = field(default_factory=set)
    other_module: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    #: The classes and functions that the state is made of.
    parts: list[str] = field(default_factory=list)
    set_up: list[str] = field(default_factory=list)
    #: A loop that trains before the others do.
    first_phase: str = ""
    above: list[str] = field(default_factory=list)
    each_step: list[str] = field(default_factory=list)
    below: list[str] = field(default_factory=list)
    ending: list[str] = field(default_factory=list)
    #: The innermost loop is `for <target> in <source>`.
    source: str = ""
    target: str = ""
    wrapper: str = "{}"
    is_coarse: bool = False
    #: A second inner loop, and the code between the two.
    between: list[str] = field(default_factory=list)
    second_steps: int = 0
    second_body: list[str] = field(default_factory=list)

    def at_epoch(self, epoch, where, *blocks):
        """Run `blocks` once: `above` or `below` the inner loop, or in its second step."""
        condition = f"step == {epoch * self.steps + 1}" if where == "each_step" else f"epoch == {epoch}"
        getattr(self, where).append(under(f"if {condition}:", *blocks))
