"""The Trainer of Hugging Face's transformers. It takes the process group that it finds.

mpirun -np 2 python with_trainer.py     # or torchrun
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import sdmacoll.torch

sdmacoll.torch.init_process_group()
arguments = TrainingArguments(
    max_steps=4, use_cpu=not torch.cuda.is_available(), save_strategy="no", disable_tqdm=True
)

model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
texts = [(start + torch.arange(8)) % 32 for start in range(64)]
samples = [{"input_ids": text, "labels": text} for text in texts]
trainer = Trainer(model, arguments, train_dataset=samples)
trainer.train()

weights = trainer.accelerator.gather(model.lm_head.weight.detach()[None])
assert (weights == weights[0]).all()
trainer.accelerator.print(f"{len(weights)} ranks agree: {torch.distributed.group.WORLD.stats()}")
