"""What watch adds to the time of a training step."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pystate
from benchmarks.training import (
    Regression,
    Training,
    bert,
    images,
    llama,
    resnet50,
    t5,
    timed_pairs,
    tokens,
    transformers,
    twins,
    with_lora,
)
from tests.helpers import EMULATED

original = pytest.importorskip("transformers.debug_utils")


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def narrow_llama(lora=False, **options):
    """It has 423 modules and next to no arithmetic, so Python's time is the whole step."""
    model = llama(layers=32, hidden=32, heads=2, mlp=64, vocabulary=64)
    return Training(with_lora(model, 4) if lora else model, tokens(model, 1, 8), **options)


def resnet_on_images(width):
    model = resnet50(width)
    return Training(model, images(model, 4, 32))


def tiny_bert():
    model = bert(layers=12, hidden=16)
    return Training(model, tokens(model, 1, 8))


def mlp():
    layers = nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    return Regression(nn.Sequential(*layers), torch.randn(64, 16))


# Each has a target, and the number of steps that are timed.
SHORT_STEPS = {
    "launch-bound Llama": (narrow_llama, 1.04, 1000),
    "launch-bound Llama with LoRA": (partial(narrow_llama, lora=True), 1.04, 500),
    "launch-bound Llama, 8 accumulated batches": (partial(narrow_llama, accumulate=8), 1.04, 200),
    "tiny BERT": (tiny_bert, 1.06, 1000),
    "ResNet-50, 4 images of 32x32": (partial(resnet_on_images, 64), 1.05, 200),
    "ResNet-50 at 1/8 of its width, the same images": (partial(resnet_on_images, 8), 1.06, 1000),
    "MLP of three layers": (mlp, 1.4, 1000),
}


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", SHORT_STEPS)
def test_the_first_1000_steps(race_in_pairs, benchmark, name):
    make, target, steps = SHORT_STEPS[name]
    pairs = partial(timed_pairs, twins(make()), 4 if benchmark.disabled else steps)
    race_in_pairs(f"watch, {name}", "no monitor", pairs, at_most=target)


@pytest.mark.usefixtures("one_thread")
def test_against_other_monitors(race):
    ours, bare = twins(narrow_llama())
    theirs = narrow_llama()
    original.DebugUnderflowOverflow(theirs.model)

    def detecting_anomalies():
        with torch.autograd.set_detect_anomaly(True):
            return bare.seconds()

    rivals = {"DebugUnderflowOverflow": theirs.seconds, "detect_anomaly": detecting_anomalies}
    with ours.watch(ranges_every=100) as watching:
        ours.seconds()
        peers = {"no monitor": bare.seconds, **rivals}
        result = race(ours.seconds, peers, 41, self_timed=True, slow=["detect_anomaly"])
    assert watching.step > 1
    work = "watch, launch-bound Llama, an ordinary step"
    result.takes(work, "no monitor")
    result.adds(work, "no monitor", result.fastest(*rivals))
    result.draw("Watching a launch-bound training step")


def steady_pairs(benchmark, pair, turns, tape=False):
    return timed_pairs(pair, 2 if benchmark.disabled else turns, steady=True, tape=tape)


def t5_small(benchmark, wrap=lambda model: model):
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    batch = tokens(model, 4, 8 if benchmark.disabled else 128)
    return Training(wrap(model), batch)


def test_t5_small(race_in_pairs, benchmark):
    pairs = partial(steady_pairs, benchmark, twins(t5_small(benchmark)), 16)
    race_in_pairs("watch, t5-small step, 4x128", "no monitor", pairs, at_most=1.02)


def test_the_tape_on_t5_small(race_in_pairs, benchmark):
    pairs = partial(steady_pairs, benchmark, twins(t5_small(benchmark)), 16, tape=True)
    race_in_pairs("watch with the tape, t5-small step, 4x128", "no monitor", pairs, at_most=1.03)


def test_t5_small_under_ddp(race_in_pairs, benchmark):
    from tests.ranks import started

    def on_a_rank(benchmark):
        pystate.PartialState()
        torch.set_num_threads(1)
        pair = [t5_small(benchmark, nn.parallel.DistributedDataParallel) for _ in range(2)]
        pair[1].batch = pair[0].batch
        for one in pair:
            one.seconds(2)  # DDP rebuilds its buckets in the second step.
        return steady_pairs(benchmark, pair, 10)

    def pairs():
        with started(2) as ranks:
            return ranks.run(on_a_rank, SimpleNamespace(disabled=benchmark.disabled), seconds=900)[
                0
            ]

    race_in_pairs("watch, t5-small step, 4x128 on each of 2 DDP ranks", "no monitor", pairs, 1.02)


def test_a_compiled_model(race_in_pairs, benchmark):
    model = t5(vocab_size=8000, **({"num_layers": 1} if benchmark.disabled else {}))
    pair = twins(Training(model, tokens(model, 4, 8 if benchmark.disabled else 128)))
    for one in pair:
        one.model.compile(backend="eager" if benchmark.disabled else "inductor")
        one.seconds()
    pairs = partial(steady_pairs, benchmark, pair, 6)
    race_in_pairs("watch, compiled T5 step", "no monitor", pairs, at_most=1.05)


def test_parts_that_are_called_one_by_one(race):
    def stepper(count):
        model = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        watches.append(pystate.watch(model, optimizer, out=None, ranges_every=1000))

        def step():
            h = torch.ones(4)
            for part in model:
                h = part(h)
            h.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return step

    watches = []
    result = race(stepper(2000), {"200 parts": stepper(200)}, seconds=8)
    assert all(one.step > 1 and len(one.history[-1].outputs) >= 200 for one in watches)
    result.takes("watch, 2,000 parts called one by one", "200 parts", at_most=12)


def llama_1b(toy, lora=False):
    model = llama(2, 64, 4, 64, 64) if toy else llama(22, 2048, 32, 5632, 32000)
    model = with_lora(model.bfloat16(), 16) if lora else model
    return model, tokens(model, 4, 8 if toy else 512 if lora else 2048)


def t5_of_small_size(toy):
    model = t5(num_layers=1, d_model=16, d_ff=16, vocab_size=64) if toy else t5()
    return model, tokens(model, 16, 8 if toy else 128)


def resnet_on_imagenet(toy):
    model = resnet50(2 if toy else 64).to(memory_format=torch.channels_last)
    return model, images(model, *((2, 64) if toy else (256, 224)))


GPU_STEPS = {
    "1B Llama, 4x2048": (llama_1b, 1.01),
    "1B Llama with LoRA, 4x512": (partial(llama_1b, lora=True), 1.03),
    "T5-small, 16x128": (t5_of_small_size, 1.03),
    "ResNet-50, 256 images": (resnet_on_imagenet, 1.03),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GPU_STEPS)
def test_whole_gpu_steps(race_in_pairs, benchmark, name, device):
    """Without a real GPU they run at toy size, so that a slip is found before one is needed."""
    (make, target), toy = GPU_STEPS[name], device == "cpu" or EMULATED
    with torch.device(device):
        training = Training(*make(toy), autocast=torch.bfloat16, clips=True)
    # A GPU's kernels do not repeat their bits, and each update moves a weight by about the rate.
    options = {"steps_per_turn": 2 if toy else 5, "steady": True, "tolerance": 0 if toy else 2e-4}
    pairs = partial(timed_pairs, twins(training), 2 if toy else 5, **options)
    if device == "cpu":
        benchmark.pedantic(pairs)
    else:
        race_in_pairs(f"watch, {name}, bf16 autocast", "no monitor", pairs, at_most=target)
