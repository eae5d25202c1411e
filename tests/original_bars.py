"""The example trainers with the bar code that they had before they were wrapped."""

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


def with_original_bars(name, folder):
    source = (EXAMPLES / name).read_text()
    for wrapped, original in ORIGINAL_BARS[name].items():
        assert wrapped in source
        source = source.replace(wrapped, original)
    shutil.copy(EXAMPLES / "toy.py", folder)
    (folder / name).write_text(source)
    return folder / name
