"""A tensor that lies in a writable memory map is treated as NumPy's array is."""

from pathlib import Path

import pytest

from mapping import Trainer, printed_ignore, write_later

MAKE = "import torch\nos.path.exists('data.bin') or np.ones(24, 'f').tofile('data.bin')\n"
SHARED = "torch.from_file('data.bin', shared=True, size=24)"
TENSORS = {
    "from_file": f"data = {SHARED}",
    "from_numpy": "data = torch.from_numpy(np.memmap('data.bin', 'f'))",
    "a module's buffer": f"model = torch.nn.Module()\nmodel.register_buffer('table', {SHARED})\ndata = model.table",
}


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_it_is_exact_and_never_written_over_another_jobs_bytes(tensor):
    trainer = Trainer(MAKE + tensor, imports="torch")
    for step in (0, 7):
        trainer.kill_at(step)
    trainer.assert_ends_exactly(first_step=6)

    trainer.kill_at(7, "shared")
    theirs = write_later("shared/data.bin")
    trainer.options = printed_ignore(trainer.refusal("something else has written to it", folder="shared"))
    assert Path("shared/data.bin").read_bytes() == theirs
    assert trainer.run("shared").code == 0
    assert Path("shared/data.bin").read_bytes()[:24] == theirs[:24]
