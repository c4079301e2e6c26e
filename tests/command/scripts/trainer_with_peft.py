"""A LoRA model with a loss of its own. With `faulty`, one sample has no token that counts."""

import sys

import peft
import torch
import transformers


def build():
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)


class WeightedTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        ids, mask = inputs["input_ids"], inputs["mask"]
        scores = model(input_ids=ids).logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
        return -((scores * mask).sum(1) / mask.sum(1)).mean()  # culprit


def make_trainer(folder, is_faulty):
    model = build()
    rows = [{"input_ids": torch.randint(32, (8,)), "mask": torch.ones(8)} for _ in range(16)]
    rows[9]["mask"] *= not is_faulty
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
        bf16=True,
        disable_tqdm=True,
    )
    trainer = WeightedTrainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


if __name__ == "__main__":
    trainer = make_trainer("output", "faulty" in sys.argv)
    trainer.train()
    print([one.tolist() for one in trainer.model.parameters() if one.requires_grad])
