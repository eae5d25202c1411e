"""Transformers' Trainer, with shuffling, dropout, workers, accumulation, evaluation and its own checkpoints."""

import os

import torch
import transformers
from steps import WORDS, report, step_done, torch_digest, under_a_run
from transformers.trainer_utils import get_last_checkpoint


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randint(1, 16, (count, 8))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].roll(int(torch.randint(8, ())))
        return {"input_ids": row, "labels": row}


class Steps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **more):
        step_done(state.global_step)


transformers.set_seed(0)
config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8, pad_token_id=0)
model = transformers.GPT2LMHeadModel(config)
options = {
    "output_dir": "out",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": 0.05,
    "warmup_steps": 2,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "dataloader_num_workers": "workers" in WORDS,
    "dataloader_persistent_workers": "persistent" in WORDS,
    "report_to": ["tensorboard"] if "tensorboard" in WORDS else [],
    "use_cpu": True,
}
callbacks = [Steps(), transformers.EarlyStoppingCallback(5)]
if "trl" in WORDS:
    import datasets
    import peft
    import tokenizers
    import trl

    vocabulary = tokenizers.models.WordLevel({str(number): number for number in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="0", eos_token="1"
    )
    train, test = (datasets.Dataset.from_dict({"input_ids": Rows(count).rows.tolist()}) for count in (10, 4))
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**options, bf16=False, max_length=8),
        train_dataset=train,
        eval_dataset=test,
        processing_class=tokenizer,
        callbacks=callbacks,
        peft_config=adapter,
    )
else:
    kind, arguments = transformers.Trainer, transformers.TrainingArguments
    if "seq2seq" in WORDS:
        kind, arguments = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
    size = 10 * int(os.environ.get("WORLD_SIZE", 1))
    trainer = kind(model, arguments(**options), train_dataset=Rows(size), eval_dataset=Rows(4), callbacks=callbacks)
last = get_last_checkpoint("out") if "own-resume" in WORDS and os.path.isdir("out") else None
output = under_a_run(lambda: trainer.train(resume_from_checkpoint=last))
rows = trainer.state.log_history
history = [{key: it for key, it in row.items() if "second" not in key and "time" not in key} for row in rows]
report(torch_digest(trainer.model), output.training_loss, trainer.state.best_model_checkpoint, history)
