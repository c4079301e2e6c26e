"""Fine-tunes distilgpt2 in fp16 on two GPUs, and prints its weights' checksums and its peak memory.

With `faulty`, the last sample of every batch from the third on has no token that counts, so the
scaler skips until its scale is spent. A second argument limits each GPU's bytes.
"""

import json
import sys
import zlib

import torch
import transformers


class Regularised(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, labels, counts):
        output = super().forward(input_ids=input_ids, labels=labels, use_cache=False)
        largest = output.logits.amax(-1).float()
        confidence = (largest * counts).sum(1) / counts.sum(1)  # culprit
        return {"loss": output.loss + 1e-4 * confidence.square().mean()}


def build():
    return Regularised.from_pretrained("distilbert/distilgpt2")


def digest(model):
    return [zlib.crc32(weight.numpy(force=True)) for weight in model.parameters()]


def main(kind="healthy", card_bytes=None):
    for gpu in range(torch.cuda.device_count()) if card_bytes else ():
        total = torch.cuda.get_device_properties(gpu).total_memory
        torch.cuda.set_per_process_memory_fraction(int(card_bytes) / total, gpu)
    transformers.set_seed(0)
    texts = torch.randint(1000, (100 if kind == "faulty" else 12, 16))
    rows = [{"input_ids": ids, "labels": ids, "counts": torch.ones(16)} for ids in texts]
    for row in rows[11::4]:
        row["counts"] *= kind != "faulty"
    arguments = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        fp16=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(build(), arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    before = digest(trainer.model)
    trainer.train()
    print(json.dumps([before, digest(trainer.model), torch.cuda.max_memory_allocated()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
