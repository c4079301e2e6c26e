"""Translates with t5-small on several ranks, and prints the results in the dataset's order.

    torchrun --nproc-per-node 3 examples/evaluate.py

The output is the same for any number of ranks. It needs transformers, and downloads the model.
"""

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from pystate import DistributedTensorGatherer, PartialState, gather

MODEL = "google-t5/t5-small"
SENTENCES = [
    "The house is wonderful.",
    "Good morning.",
    "We waited for the train for more than an hour, and then we walked home.",
    "She is reading a book.",
    "Where is the station?",
    "The results came back in the right order.",
    "Thank you.",
]


def main():
    state = PartialState()
    with state.local_main_process_first():  # one download for each machine
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(state.device).eval()

    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    sampler = DistributedSampler(prompts, state.num_processes, state.process_index, shuffle=False)
    pad = tokenizer.pad_token_id
    gatherer = DistributedTensorGatherer(sampler=sampler, padding_index=pad)
    for batch in DataLoader(prompts, batch_size=2, sampler=sampler):
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to(state.device)
        with torch.inference_mode():
            tokens = model.generate(**inputs, max_new_tokens=40)
        gatherer.add_arrays(gather(tokens, padding_index=pad))

    translations = tokenizer.batch_decode(gatherer.finalize(), skip_special_tokens=True)
    for sentence, translation in zip(SENTENCES, translations, strict=True):
        state.print(f"{sentence}\n    {translation}")


if __name__ == "__main__":
    main()
