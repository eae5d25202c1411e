"""The example that fine-tunes with Transformers' Trainer, on a small model of the same kind."""

import pytest

from harness import EXAMPLES, LAUNCH, Child, results, wait_until

pytestmark = pytest.mark.slow

MAKE_A_MODEL = """
import tokenizers, transformers
words = ["<end>", "plus", "is", ".", *map(str, range(13))]
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("small")
config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=17, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(config).save_pretrained("small")
"""


def test_goes_on_after_a_kill_with_no_line_of_ours(tmp_path):
    script = EXAMPLES / "lora_trainer.py"
    assert "import resumable" not in script.read_text()
    (tmp_path / "make.py").write_text(MAKE_A_MODEL)
    assert Child([tmp_path / "make.py"], tmp_path, "trl").wait().code == 0
    words = [script, "--model", tmp_path / "small", "--largest", 6]
    plain = Child(words, tmp_path / "plain", "trl").wait()
    killed = Child([*LAUNCH, *words], tmp_path, "trl")
    wait_until(lambda: any(tmp_path.glob("run/ckpt-0000001[3-9]/manifest.json")), lambda: killed.output)
    assert killed.kill().code == -9
    rerun = Child([*LAUNCH, *words], tmp_path, "trl").wait()
    assert "resuming at epoch 1/3" in rerun.output and results(rerun.output) == results(plain.output) != []
