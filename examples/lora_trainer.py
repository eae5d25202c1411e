"""A LoRA fine-tune of distilgpt2 with Transformers' Trainer. Start it as: resumable run lora_trainer.py"""

import argparse
import hashlib

import peft
import transformers
from datasets import Dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--largest", type=int, default=12, help="it learns the sums of numbers up to this")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
numbers = range(1, args.largest + 1)
sums = Dataset.from_dict({"text": [f"{a} plus {b} is {a + b}." for a in numbers for b in numbers]})
sums = sums.map(lambda row: tokenizer(row["text"])).train_test_split(0.1, seed=0)

adapter = peft.LoraConfig(r=8, lora_dropout=0.05, fan_in_fan_out=True, task_type="CAUSAL_LM")
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(args.model), adapter)
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "lora-sums",
        num_train_epochs=args.epochs,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        eval_strategy="epoch",
        save_total_limit=1,
        report_to=[],
    ),
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=sums["train"],
    eval_dataset=sums["test"],
)
loss = trainer.train().training_loss
trained = b"".join(it.detach().cpu().numpy().tobytes() for it in model.parameters() if it.requires_grad)
print(f"\nresult: loss {loss}, adapter {hashlib.sha256(trained).hexdigest()[:16]}")
