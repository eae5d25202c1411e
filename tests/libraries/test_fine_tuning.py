"""Hugging Face: the LoRA example, on a real model from the hub; and metrics."""

import signal

import pytest

from harness import EXAMPLES, Child, assert_skipped, items_in, launcher, results, watched
from replaying import assert_exact_through_crashes, tick

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_metric_of_evaluate_keeps_the_batches_that_it_was_given(in_memory):
    import datasets
    import evaluate

    class Listing(evaluate.Metric):
        def _info(self):
            kinds = [dict.fromkeys(["predictions", "references"], datasets.Value(it)) for it in ("string", "int64")]
            return evaluate.MetricInfo("", "", list(map(datasets.Features, kinds)))

        def _compute(self, predictions, references):
            return {"pairs": list(zip(predictions, references))}

    def trainer(run, loop):
        metric, history = Listing(keep_in_memory=in_memory, cache_dir="cache"), []
        with run:
            for epoch in loop(range(2), "epoch"):
                for batch in loop(range(3), "validate"):
                    metric.add_batch(predictions=[epoch, batch], references=[7, 8])
                    metric.add(prediction=batch, reference=9)
                    tick()
                history.append(metric.compute())
        return history

    assert_exact_through_crashes(trainer)
