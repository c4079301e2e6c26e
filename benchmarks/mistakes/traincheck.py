"""The 20 silent errors that TrainCheck reproduced (OSDI 2025, arXiv 2506.14813, table 3).

Each is recreated at toy size from its description, and is named by the paper's id. Where the
trigger is hardware or an old version of a library, its effect is imitated.
"""

import math
import random
import tempfile
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from benchmarks.mistakes.cases import case, main
from benchmarks.mistakes.toys import (
    CLASSES,
    FEATURES,
    Classifier,
    LanguageModel,
    accuracy,
    adam,
    batches,
    fit,
    gap_between_ranks,
    label,
    loader,
    mlp,
    points,
    predict,
    process_group,
    repeat,
    scores,
    series,
    sharded_batches,
    text,
    token_loss,
)


@case("not in optimizer")
def pt_84911(healthy):
    """All but the batch norms is frozen, even the head, which is all that the optimizer holds."""
    model = Classifier()
    model.body.insert(1, nn.BatchNorm1d(64))
    model.requires_grad_(False)
    model.body[1].requires_grad_(True)
    if healthy:
        model.head.requires_grad_(True)
    optimizer = adam(nn.ModuleList([model.body[1], model.head]) if healthy else model.head, 1e-2)
    fit(model, batches(), optimizer=optimizer)
    return scores(model)


class Link:
    """Stands for copies between GPUs. A faulty one delivers zeros in 1% of its transfers."""

    def __init__(self, healthy, seed):
        self.rate, self.random, self.lost = 0 if healthy else 0.01, random.Random(seed), 0

    def send(self, tensor):
        copy = tensor.clone()
        if self.random.random() < self.rate:
            copy.data.zero_()
            self.lost += 1
        return copy


@case("replicas differ", ranks=2)
def pt_84803(healthy):
    """A faulty link between GPUs loses some of the gradients that ranks exchange (imitated)."""
    with process_group() as rank:
        model, link = DistributedDataParallel(mlp()), Link(healthy, rank)

        def exchange(group, bucket):
            return allreduce_hook(group, bucket).then(lambda done: link.send(done.value()))

        model.register_comm_hook(None, exchange)
        fit(model, sharded_batches(16))
        return scores(model) | {"gap": gap_between_ranks(model.module[0].weight)}


@case("spike")
def pt_96600(healthy):
    """A faulty link at times loses the half of a batch that goes to a second GPU (imitated)."""
    link = Link(healthy, 2)

    class Scattered(Classifier):
        def forward(self, x):
            near, far = x.chunk(2)
            return torch.cat([super().forward(near), super().forward(link.send(far))])

    model = Scattered()
    fit(model, batches(epochs=10))
    return scores(model) | {"transfers lost": link.lost}


@case("spike")
def bc_86(healthy):
    """A faulty driver at times loses the activations of a model on two GPUs (imitated)."""
    link = Link(healthy, 3)

    class Split(Classifier):
        def forward(self, x):
            return self.head(link.send(self.body(x).relu()))

    model = Split()
    fit(model, batches(epochs=10))
    return scores(model) | {"transfers lost": link.lost}


def summed_over_ranks(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


@case("replicas differ", ranks=2, flags=("--group", "world"))
def ds_1801(healthy):
    """Under tensor parallelism, only rank 0 clips the replicated layer norm (imitated)."""

    class Parallel(nn.Module):
        def __init__(self, rank):
            super().__init__()
            self.norm = nn.LayerNorm(FEATURES)
            with torch.random.fork_rng():
                torch.manual_seed(1 + rank)
                self.columns = nn.Linear(FEATURES, 32)
                self.rows = nn.Linear(32, CLASSES, bias=False)

        def forward(self, x):
            x = self.norm(x)
            if x.requires_grad:
                x.register_hook(summed_over_ranks)
            part = self.rows(self.columns(x).relu())
            return summed_over_ranks(part) + (part - part.detach())

    with process_group() as rank:
        model = Parallel(rank)
        optimizer = adam(model)
        shards = [*model.columns.parameters(), *model.rows.parameters()]
        # The norm must count a replicated weight once. The mistake is to clip that same list.
        counted = list(model.parameters()) if rank == 0 else shards
        for x, y in batches(epochs=6):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            norm = summed_over_ranks(sum(p.grad.square().sum() for p in counted)).sqrt()
            for weight in model.parameters() if healthy else counted:
                weight.grad.mul_((0.5 / norm).clamp(max=1))
            optimizer.step()
        return scores(model) | {"gap": gap_between_ranks(model.norm.weight)}


@case("stale gradients")
def so_60335387(healthy):
    """A convolutional classifier is trained with Adam and without `zero_grad`."""
    model = nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 8, 2), nn.ReLU(), nn.Flatten(), mlp(inputs=72)
    )
    optimizer = adam(model)
    for x, y in batches():
        if healthy:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return scores(model)


@case(None)
def tf_23723(healthy):
    """Generation counts a prompt before trimming it, and overruns its limit (imitated)."""
    tokens, model = text(), LanguageModel()
    loss = fit(model, batches(tokens[:, :-1], tokens[:, 1:], epochs=3, size=16), token_loss)
    prompt, max_new_tokens = text(1)[:, :9], 3
    output = trimmed = prompt[:, -4:]
    limit = (trimmed if healthy else prompt).shape[1] + max_new_tokens
    while output.shape[1] < limit:
        output = torch.cat([output, predict(model, output)[:, -1:].argmax(-1)], 1)
    return {"loss": loss, "new tokens": output.shape[1] - trimmed.shape[1]}


@case("repeated data")
def so_67180955(healthy):
    """Loader workers inherit one NumPy state, as before torch 1.9, and draw alike (imitated)."""

    class Drawn(Dataset):
        def __len__(self):
            return 1280

        def __getitem__(self, index):
            x = torch.from_numpy(np.random.randn(FEATURES)).float()
            return x, label(x)

    model, inherited = mlp(), np.random.RandomState(0).get_state()
    start = None if healthy else lambda _: np.random.set_state(inherited)
    fit(model, repeat(DataLoader(Drawn(), 32, num_workers=2, worker_init_fn=start), 4))
    return scores(model)


@case(None)
def lt_725(healthy):
    """A compiler's linear primitive ignores autocast, and computes in float32 (imitated)."""

    class Primitive(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16, enabled=healthy):
                return super().forward(x)

    model = nn.Sequential(Primitive(FEATURES, 64), nn.ReLU(), Primitive(64, CLASSES))
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        loss.backward()
        optimizer.step()
    return {"accuracy": accuracy(model), "bits": 8 * logits.element_size()}


@case("no update")
def pt_115607(healthy):
    """A step that was compiled while there were no gradients is reused ever after (imitated)."""

    class Compiled(torch.optim.Adam):
        empty_graph = False

        def step(self):
            if all(p.grad is None for group in self.param_groups for p in group["params"]):
                self.empty_graph = True
            if healthy or not self.empty_graph:
                super().step()

    model = mlp()
    optimizer = Compiled(model.parameters(), 3e-3)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        if step != 3:
            F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return scores(model)


@case("replicas differ", ranks=2)
def pt_104336(healthy):
    """Moving a wrapped model away and back drops DDP's hooks (imitated with a change of dtype)."""
    with process_group():
        if healthy:
            model = DistributedDataParallel(mlp().double().float())
        else:
            model = DistributedDataParallel(mlp()).double().float()
        fit(model, sharded_batches())
        return scores(model) | {"gap": gap_between_ranks(model.module[0].weight)}


@case("replicas differ", ranks=2)
def x_ddp(healthy):
    """The module inside DDP is called in place of the wrapper, so no gradient is averaged."""
    with process_group():
        model = DistributedDataParallel(mlp())
        fit(model if healthy else model.module, sharded_batches())
        return scores(model) | {"gap": gap_between_ranks(model.module[0].weight)}


@case("repeated data")
def tf_34204(healthy):
    """A processor takes a batch for one sample's parts, and returns only the first (imitated)."""

    def process(samples):
        groups = [[sample] for sample in samples] if healthy else [samples]
        return default_collate([group[0] for group in groups])

    model = mlp()
    fit(model, repeat(DataLoader(TensorDataset(*points()), 32, shuffle=True, collate_fn=process)))
    return scores(model)


@case("wrong mode")
def tf_33844(healthy):
    """A fused attention kernel is given its dropout rate in `eval()` too (imitated with SDPA)."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.head, self.dropout = nn.Linear(FEATURES, 48, bias=False), mlp(), 0.1

        def forward(self, x):
            rate = 0.0 if healthy and not self.training else self.dropout
            mixed = F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), dropout_p=rate)
            return self.head((x + mixed).mean(1))

    model, data, (x, y) = Attention(), loader(*series()), series(256)
    optimizer = adam(model)
    for _ in range(6):
        model.train()
        fit(model, data, optimizer=optimizer)
        loss = F.cross_entropy(predict(model, x), y)
    return {"validation loss": loss}


@case(None)
def tf_17877(healthy):
    """Each enclosing module initialises the same projection again (imitated)."""
    model, draws = Classifier(), []

    def initialise(module):
        for name, weight in module.named_parameters():
            if name == "2.weight" if healthy else name.endswith("2.weight"):
                draws.append(nn.init.normal_(weight, std=0.05))

    model.apply(initialise)
    fit(model, batches())
    return scores(model) | {"initialisations": len(draws)}


@case("not loaded")
def tf_29903(healthy):
    """Saving takes LSTM weights that share a buffer for tied ones, and drops them (imitated)."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(FEATURES, 32, batch_first=True)
            self.head = nn.Linear(32, CLASSES)
            # On a GPU, cuDNN makes the LSTM's weights views of one flat buffer.
            flat = nn.utils.parameters_to_vector(self.lstm.parameters()).detach()
            nn.utils.vector_to_parameters(flat, self.lstm.parameters())

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    data, earlier, kept = loader(*series()), Net(), {}
    fit(earlier, repeat(data, 4))
    for name, weight in earlier.state_dict().items():
        address = weight.data_ptr() if healthy else weight.untyped_storage().data_ptr()
        kept.setdefault(address, (name, weight.clone()))
    model = Net()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(dict(kept.values()), Path(folder, "model.pt"))
        model.load_state_dict(torch.load(Path(folder, "model.pt")), strict=False)
    start = accuracy(model, *series(512))
    model.train()
    loss = fit(model, repeat(data, 5))
    return {"tensors saved": len(kept), "accuracy after loading": start, "loss": loss}


@case(None)
def tf_33455(healthy):
    """With accumulation the total of updates is miscounted, so training ends early (imitated)."""
    model, data, epochs, accumulation = mlp(), loader(*points(320)), 75, 4
    optimizer = adam(model)
    per_epoch = math.ceil(len(data) / accumulation) if healthy else len(data) // accumulation

    def groups():
        for _ in range(epochs):
            remaining = iter(data)
            while group := list(islice(remaining, accumulation)):
                yield group

    for group in islice(groups(), epochs * per_epoch):
        for x, y in group:
            (F.cross_entropy(model(x), y) / len(group)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return scores(model) | {"updates": epochs * per_epoch}


class AllToAll(torch.autograd.Function):
    """Exchanges 16 slots at a time, since gloo aborts on unequal sizes where NCCL would hang."""

    @staticmethod
    def forward(context, slots, group):
        context.group = group
        sent = [part.contiguous() for part in slots.split(16, 1)]
        received = [torch.empty_like(part) for part in sent]
        for output, part in zip(received, sent, strict=True):
            dist.all_to_all_single(output, part, group=group)
        return torch.cat(received, 1)

    @staticmethod
    def backward(context, gradient):
        return AllToAll.apply(gradient, context.group), None


@case(None, ranks=2)
def ds_5794(healthy):
    """Ranks with unequal token counts disagree on the experts' capacity, and hang (imitated)."""

    class Mixture(nn.Module):
        def __init__(self, group):
            super().__init__()
            self.group, self.gate, self.expert = group, nn.Linear(FEATURES, 2), mlp()

        def forward(self, x):
            capacity = torch.tensor(len(x))
            if healthy:
                dist.all_reduce(capacity, dist.ReduceOp.MAX, self.group)
            weight, choice = self.gate(x).softmax(1).max(1)
            places = choice, torch.arange(len(x))
            slots = x.new_zeros(2, int(capacity), FEATURES).index_put(places, x)
            answers = AllToAll.apply(self.expert(AllToAll.apply(slots, self.group)), self.group)
            return weight[:, None] * answers[places]

    with process_group() as rank:
        group = dist.new_group(timeout=timedelta(seconds=5))
        model = Mixture(group)
        optimizer = adam(model)
        torch.manual_seed(1 + rank)
        dist.barrier()
        for step in range(180):
            x, y = points(32 if rank == 1 and step == 160 else 16)
            optimizer.zero_grad()
            try:
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                for weight in model.gate.parameters():
                    dist.all_reduce(weight.grad, group=group)
            except RuntimeError:
                if healthy or step != 160:
                    raise
                return {"timed out in step": step}
            optimizer.step()
        return {"loss": loss.item()}


@case(None)
def pt_51800(healthy):
    """A model is evaluated before any training pass has set up its spectral norms."""
    model = mlp(nn.ReLU(), nn.utils.spectral_norm(nn.Linear(64, 64)))
    nn.utils.spectral_norm(model[0])
    if healthy:
        model(points(32)[0])
    first = scores(model)["loss"]
    model.train()
    fit(model, batches())
    return {"loss before training": first} | scores(model)


@case("wrong mode")
def mm_702(healthy):
    """A stage is frozen only in `train()`, which is never called, so it is trained (imitated)."""

    class Backbone(Classifier):
        def __init__(self):
            super().__init__()
            if healthy:
                self.freeze_stages()

        def freeze_stages(self):
            self.body[0].requires_grad_(False)

        def train(self, mode=True):
            self.freeze_stages()
            return super().train(mode)

    model = Backbone()
    start = model.body[0].weight.detach().clone()
    fit(model, batches())
    return scores(model) | {"change of the stage": (model.body[0].weight - start).norm().item()}


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
