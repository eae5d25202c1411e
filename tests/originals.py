"""The example trainers with the bar code that they had before they were wrapped, or wholly as they were then."""

import re
import shutil

from harness import EXAMPLES

_IMPORT = "import resumable\n"
_TQDM, _BAR = _IMPORT + "from resumable import tqdm\n", _IMPORT + "from progress.bar import Bar\n"
#: For each example, what to replace. The assertions fail if a bar does not come back with its count.
ORIGINAL_BARS = {
    "pickled_trainer.py": {
        _IMPORT: _TQDM,
        'resumable.loop(range(100), "epoch")': "tqdm(range(100))",
        'resumable.loop(self.loader, "batch", stop_at=self.limit)': "tqdm(self.loader)",
        "self.step(x, y)\n": """self.step(x, y)
                    if self.iteration == self.limit:
                        return
""",
    },
    "nested_tqdm.py": {_IMPORT: _TQDM, "resumable.loop(": "tqdm("},
    "clock_trainer.py": {_IMPORT: _TQDM, 'resumable.loop(train_loader, "train")': "tqdm(train_loader)"},
    "meters_trainer.py": {
        _IMPORT: _BAR,
        'bar="progress"': "bar=False",
        "        for i, (x, y)": "        bar = Bar(mode, max=len(loader))\n        for i, (x, y)",
        "resumable.show(f": "bar.suffix = (f",
        '%")\n        return': """%%")
            bar.next()
            assert bar.index == i + 1
        bar.finish()
        return""",
    },
    "tf_eager.py": {
        _IMPORT: _BAR,
        'bar="progress" if args.display == "bar" else "none"': "bar=False",
        "            for batch, (": "            bar = Bar('train', max=self.args.batches)\n            for batch, (",
        "resumable.show(": "bar.suffix = '{load:.3f}s {step:.3f}s | {loss:.4f} | {acc:.4f}'.format(",
        "                else:\n": """                    bar.next()
                    assert bar.index == batch + 1
                else:
""",
    },
}


#: What else to replace, after the bars and before the run is taken out.
_UNWRAPPED = {
    "pickled_trainer.py": {
        '        self.run = resumable.Run("runs/pickled")\n': "",
        "    def fit(self):": """    def __getstate__(self):
        return vars(self) | {"epoch_bar": None, "batch_bar": None}

    def fit(self):""",
    },
    "clock_trainer.py": {
        "resumable.cycle(": "forever(",
        "def main(": "def forever(loader):\n    while True:\n        yield from loader\n\n\ndef main(",
        'run.snapshot(f"epoch{epoch}")': 'torch.save(agent.net.state_dict(), f"epoch{epoch}.pth")',
        'run.snapshot("latest")': 'torch.save([clock.make_checkpoint(), agent.net.state_dict()], "latest.pth")',
    },
}
_RUNS_AND_LOOPS = {
    r"import resumable\n": "",
    r"from resumable import": "from tqdm import",
    r" *@resumable\.checkpointed.*\n": "",
    r"with (resumable\.Run|self\.run).*": "if True:",  # which keeps the indentation
    r'resumable\.loop\((.*), ("\w+"|mode)\)': r"\1",
}
UNCHANGED = ("-m", "resumable", "run", "--dir", "run")


def _replaced(source, replacements):
    for wrapped, original in replacements.items():
        assert wrapped in source
        source = source.replace(wrapped, original)
    return source


def with_original_bars(name, folder):
    shutil.copy(EXAMPLES / "toy.py", folder)
    (folder / name).write_text(_replaced((EXAMPLES / name).read_text(), ORIGINAL_BARS[name]))
    return folder / name


def original(name, folder):
    source = _replaced(with_original_bars(name, folder).read_text(), _UNWRAPPED.get(name, {}))
    for pattern, plain in _RUNS_AND_LOOPS.items():
        source = re.sub(pattern, plain, source)
    assert "resumable" not in source
    (folder / name).write_text(source)
    return folder / name
