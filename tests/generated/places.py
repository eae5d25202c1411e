"""Where a piece of state lives."""

from dataclasses import dataclass

from generated.draft import fill, under


@dataclass(frozen=True)
class Place:
    """Code in which `$name` is the idiom's name and `$Name` a class's. `target` is what `$x` stands for.

    A place with `exists` can be empty; any other holds None instead. A place with `function` is private: the loops
    reach it only by calling `$call(action, step, value)`, whose code replaces `$body`.
    """

    label: str
    target: str
    set_up: str = ""
    definitions: str = ""
    exists: str = ""
    function: str = ""
    call: str = "$name"
    is_global: bool = False
    is_in_other_module: bool = False
    weight: float = 1


def _attribute(label, owner, definitions="", **more):
    """`held`, on the object that the expression `owner` makes."""
    return Place(label, "$name.held", f"$name = {owner}", definitions, "hasattr($name, 'held')", **more)


def _item(label, owner, path="", **more):
    return Place(label, f"$name{path}['held']", f"$name = {owner}", exists=f"'held' in $name{path}", **more)


WITHOUT_TORCH = [
    Place("local", "$name", weight=4),
    Place("global", "$name", exists="'$name' in globals()", is_global=True, weight=2),
    _attribute("attribute", "$Name()", "class $Name:\n    pass", weight=2),
    _attribute("slot", "$Name()", "class $Name:\n    __slots__ = ('held',)"),
    Place(
        "dataclass",
        "$name.held",
        "$name = $Name()",
        "@dataclasses.dataclass\nclass $Name:\n    rate: float = 0.1\n    held: object = None",
    ),
    Place("class attribute", "$Name.held", definitions="class $Name:\n    pass", exists="hasattr($Name, 'held')"),
    _attribute("argparse.Namespace", "argparse.Namespace(rate=0.1)", weight=0.5),
    _attribute("SimpleNamespace", "types.SimpleNamespace()", weight=0.5),
    _attribute("attribute of an estimator", "StandardScaler()", weight=0.2),
    _item("UserDict", "collections.UserDict()", weight=0.5),
    _item("ChainMap", "collections.ChainMap({}, {'rate': 0.1})", weight=0.5),
    _item("dict", "{'rate': 0.1}"),
    _item("nested containers", "{'stages': [None, ({}, 'tag')]}", "['stages'][1][0]"),
    Place("end of a long list", "$name[-1]", "$name = [0.0] * 1001", weight=0.5),
    Place(
        "complete state_dict",
        "$name.held",
        "$name = $Name()",
        """
        class $Name:
            def state_dict(self):
                return {'held': self.held}

            def load_state_dict(self, state):
                self.held = state['held']
        """,
    ),
    _attribute(
        "forgetful state_dict",
        "$Name()",
        """
        class $Name:
            rate = 0.1

            def state_dict(self):
                return {'rate': self.rate}

            def load_state_dict(self, state):
                self.rate = state['rate']
        """,
    ),
    Place("other module's attribute", "helpers.$name", exists="hasattr(helpers, '$name')"),
    Place(
        "other module's global",
        "${name}_state",
        function="def $name(action, step, value):\n    global ${name}_state\n$body",
        call="helpers.$name",
        is_in_other_module=True,
    ),
    Place(
        "closure cell",
        "held",
        "$name = make_$name()",
        function="""
        def make_$name():
            held = None

            def callback(action, step, value):
                nonlocal held
        $deeper_body

            return callback
        """,
        weight=1.5,
    ),
    Place(
        "function attribute",
        "$name.held",
        exists="hasattr($name, 'held')",
        function="def $name(action, step, value):\n$body",
    ),
    Place(
        "mutable default",
        "memory['held']",
        exists="'held' in memory",
        function="def $name(action, step, value, memory={}):\n$body",
    ),
    Place(
        "keyword-only default",
        "memory[0]",
        function="def $name(action, step, value, *, memory=[None]):\n$body",
        weight=0.5,
    ),
    Place(
        "bound method",
        "self.held",
        "$name = $Name().handle",
        exists="hasattr(self, 'held')",
        function="class $Name:\n    def handle(self, action, step, value):\n$deeper_body",
    ),
    Place(
        "functools.partial",
        "memory['held']",
        "$name = functools.partial(handle_$name, memory={})",
        exists="'held' in memory",
        function="def handle_$name(action, step, value, memory):\n$body",
    ),
]

#: Their loads would upset whatever they hold, or part it from its alias.
WITH_A_LOAD = [
    Place(
        "copying state_dict",
        "$name.held",
        "$name = $Name()",
        """
        class $Name:
            def state_dict(self):
                return {'held': copy.copy(self.held)}

            def load_state_dict(self, state):
                self.held = copy.copy(state['held'])
        """,
    ),
    Place(
        "state_dict whose load draws",
        "$name.held",
        "$name = $Name()",
        """
        class $Name:
            def state_dict(self):
                return {'held': self.held}

            def load_state_dict(self, state):
                self.held = state['held']
                np.random.rand()
        """,
    ),
]

TORCH = [
    _attribute("attribute of a module", "$Name()", "class $Name(nn.Module):\n    pass", weight=2),
    Place(
        "attribute of a submodule",
        "$name[0].held",
        "$name = nn.Sequential(nn.Linear(1, 1))",
        exists="hasattr($name[0], 'held')",
    ),
    _item("parameter group", "torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)", ".param_groups[0]"),
]


class State:
    """One holder in one place. Its methods give the code for what the loops can do with it."""

    def __init__(self, name, holder, size, place):
        self.name, self.holder, self.place = name, holder, place
        self._values = {"name": name, "Name": name.title(), "n": size}
        self._values |= {"x": self._fill(place.target), "make": self._fill(holder.make)}
        self._actions = {}
        #: Another `State`, which is given this one's object, or a view of it, whenever that is made.
        self.alias = None

    def _fill(self, template, **more):
        return fill(template, **self._values, **more)

    def _do(self, action, template, is_expression=False):
        code = self._fill(template)
        if not self.place.function or not code:
            return code
        self._actions[action] = f"return {code}" if is_expression else code
        arguments = "step, value" if action == "update" else "None, None"
        return f"{self._fill(self.place.call)}({action!r}, {arguments})"

    def assign(self, expression):
        return self._fill(f"$x = {expression}")

    def make(self):
        made = self._do("make", "$x = $make")
        return f"{made}\n{self.alias.assign(self._do('get', self.holder.view, True))}" if self.alias else made

    def leave_unmade(self):
        return "" if self.place.exists else self._do("clear", "$x = None")

    def update(self):
        return self._do("update", self.holder.update)

    def reset(self):
        return self._do("reset", self.holder.reset)

    def delete(self):
        return self._do("delete", "del $x") if self.place.exists else self.leave_unmade()

    def close(self):
        return self._do("close", self.holder.close)

    def if_made(self, *blocks):
        return under(f"if {self._do('exists', self.place.exists or '$x is not None', True)}:", *blocks)

    def record(self):
        own = f"record({self.name!r}, {self._do('read', self.holder.read, True)})"
        return f"{own}\n{self.alias.record()}" if self.alias else own

    def define(self, draft):
        """Add the classes and functions. Comes last, since a function holds only the actions that were used."""
        definitions = draft.other_module if self.place.is_in_other_module else draft.definitions
        branches = [under(f"if action == {action!r}:", code) for action, code in self._actions.items()]
        body = under("", *branches).removeprefix("\n")
        function = self._fill(self.place.function, body=body, deeper_body=under("", body).removeprefix("\n"))
        parts = draft.other_module if self.place.is_in_other_module else draft.parts
        parts.append(self._fill(self.holder.definitions))
        definitions += [self._fill(self.place.definitions), function]
        draft.set_up.insert(0, self._fill(self.place.set_up))
        if self.place.is_global:
            draft.global_names.add(self.name)
