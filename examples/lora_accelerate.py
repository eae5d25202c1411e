"""A LoRA fine-tune under Accelerate, on a streamed dataset. Kill it, and run it again.

It downloads a BERT of 90 MB, and teaches it to tell Python's builtins from `math` functions and `str` methods by their
docstrings. Only the first checkpoint writes the frozen model.
"""

import argparse
import builtins
import math

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from datasets import IterableDataset
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from toy import digest
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, get_scheduler

import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--per-class", type=int, default=40)
args = parser.parse_args()
OWNERS, BATCH_SIZE, ACCUMULATION = (builtins, math, str), 4, 2


def docstrings(count):
    functions = [
        [it for name, it in vars(owner).items() if name.islower() and name[0] != "_" and callable(it)]
        for owner in OWNERS
    ]
    for row in list(zip(*functions))[:count]:
        yield from ({"text": function.__doc__, "labels": label} for label, function in enumerate(row))


set_seed(0)
# Each batch is padded to its own length, so each process has to load its own.
loading = DataLoaderConfiguration(dispatch_batches=False)
accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION, dataloader_config=loading)
tokenizer = AutoTokenizer.from_pretrained(args.model)
stream = IterableDataset.from_generator(docstrings, gen_kwargs={"count": args.per_class})
stream = stream.shuffle(seed=0, buffer_size=32)
stream = stream.map(lambda row: tokenizer(row["text"], truncation=True, max_length=32), remove_columns="text")
loader = DataLoader(stream, BATCH_SIZE, collate_fn=DataCollatorWithPadding(tokenizer))

model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(OWNERS))
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, lora_dropout=0.1))
optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=5e-3)
scheduler = get_scheduler("inverse_sqrt", optimizer, num_warmup_steps=5)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

with resumable.Run("runs/lora", every="2s"):  # added
    for epoch in resumable.loop(range(args.epochs), "epoch"):  # wrapped
        model.train()
        total = 0.0
        for batch in resumable.loop(loader, "train"):  # wrapped
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total += loss.item()

if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained("runs/lora-adapter")
    print(f"result: summed loss {total!r}, weights {digest(model)}")
