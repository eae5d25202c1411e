"""The LoRA example, on a real model from the Hugging Face hub."""

import signal

import pytest

from harness import EXAMPLES, Child, assert_skipped, items_in, launcher, results, watched

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LOAD = """
import sys, torch, peft, safetensors.torch, transformers, resumable

def base():
    return transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=3)

loaded = peft.PeftModel.from_pretrained(base(), "runs/lora-adapter")
restored = peft.get_peft_model(base(), peft.LoraConfig(task_type="SEQ_CLS", r=4))
resumable.load("runs/lora").restore(model=restored)
restored.save_pretrained("exported")
exported, tokens = peft.PeftModel.from_pretrained(base(), "exported"), torch.arange(100, 110)[None]
assert any(it.any() for name, it in exported.state_dict().items() if "lora_B" in name)
assert torch.equal(exported(tokens).logits, loaded(tokens).logits)
"""


@pytest.fixture
def model():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "token*", "vocab.txt"])
    except LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")


def test_the_lora_example_is_exact_and_its_adapter_loads_in_peft(tmp_path, model):
    argv = [EXAMPLES / "lora_accelerate.py", "--model", model, "--epochs", 2, "--per-class", 7]
    expected = Child(argv, tmp_path / "plain", "fine-tuning", unwrapped=True).wait().output
    launch, logs = launcher(argv, tmp_path, "fine-tuning"), [tmp_path / f"items-{it}" for it in range(3)]
    saved, killed, stopped = ([0, f"epoch {epoch}", f"train {index}"] for epoch, index in [(0, 2), (0, 4), (1, 2)])
    code, output = watched(launch, logs[0], save_after=saved, kill_at=killed)({})
    assert code == -signal.SIGKILL, output
    code, output = watched(launch, logs[1], terminate_at=stopped)({})
    assert code == 128 + signal.SIGTERM, output
    assert_skipped(items_in(logs[1]), items_in(logs[0]), items_in(logs[0]).index(tuple(saved)) + 1)
    code, output = watched(launch, logs[2])({})
    assert results(output) == results(expected) != [], output
    assert items_in(logs[2])[1:] == [(0, "epoch 1", f"train {index}") for index in (3, 4, 5)]
    newest = max(tmp_path.glob("runs/lora/ckpt-*"))
    assert sum(it.stat().st_size for it in newest.iterdir() if it.stat().st_nlink == 1) < 2e6
    (tmp_path / "load.py").write_text(LOAD)
    loading = Child([tmp_path / "load.py", model], tmp_path, "fine-tuning").wait()
    assert loading.code == 0, loading.output
