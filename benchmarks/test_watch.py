import copy
import gc
import resource
import time

import pytest
import torch

import pystate

transformers = pytest.importorskip("transformers")
original = pytest.importorskip("transformers.debug_utils")


class Stepper:
    """Times training steps. The fused Adam is the fastest to compare with.

    The watched and the bare step share a model, as two copies differ by where their memory lies.
    The watch is closed in between, or its global hooks would slow the bare step too.
    """

    def __init__(self, model, ids):
        self.model, self.ids = model.train(), ids
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def bare(self):
        start = time.perf_counter()
        loss = self.model(input_ids=self.ids, labels=self.ids).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss = loss.item()  # which waits for a GPU
        return time.perf_counter() - start

    def watched(self):
        with pystate.watch(self.model, self.optimizer, out=None) as self.watching:
            seconds = self.bare()
        assert self.watching.step == len(self.watching.history) == 1
        return seconds

    def detecting_anomalies(self):
        with torch.autograd.set_detect_anomaly(True):
            return self.bare()


def race_watch(race, model, ids, rounds, work):
    ours, theirs = Stepper(model, ids), Stepper(copy.deepcopy(model), ids)
    for step in (ours.watched, theirs.bare):
        torch.manual_seed(0)
        step()
    assert ours.loss == theirs.loss
    assert len(ours.watching.history[-1].gradients) > 200
    original.DebugUnderflowOverflow(theirs.model)  # only now: the check above needs it bare
    rivals = {"DebugUnderflowOverflow": theirs.bare, "detect_anomaly": ours.detecting_anomalies}
    peers = {"no monitor": ours.bare, **rivals}
    result = race(ours.watched, peers, rounds, self_timed=True, seconds=110, slow=rivals)
    result.takes(work, "no monitor", at_most=1.05)
    result.adds(work, "no monitor", result.fastest(*rivals))
    return result


def t5_small():
    return transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")


def token_ids(benchmark, rows=4):
    return torch.randint(2, 8000, (rows, 8 if benchmark.disabled else 128))


def test_watch_on_t5_small(race, benchmark):
    result = race_watch(race, t5_small(), token_ids(benchmark), 41, "watch, t5-small step, 4x128")
    result.draw("Watching a t5-small training step")


def test_memory_over_10_000_steps(report_memory, benchmark):
    def resident():
        gc.collect()
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * resource.getpagesize()

    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    with pystate.watch(model, optimizer, out=None) as watching:
        for step in range(600 if benchmark.disabled else 10_500):
            if step == 500:
                before = resident()
            watching.run(lambda x: model(x).square().mean().backward(), torch.randn(4, 8))
            optimizer.step()
            optimizer.zero_grad()
        report_memory("watch, growth over 10,000 steps", max(0, resident() - before), at_most=2e6)


@pytest.mark.gpu
def test_watch_on_the_gpu(race):
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    ids = torch.randint(2, 32000, (4, 128), device="cuda")
    race_watch(race, model.cuda(), ids, 61, "watch, GPU T5 step")


def small_t5():
    """t5-small's layers with a smaller vocabulary, built from a config."""
    config = transformers.T5Config(vocab_size=8000, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


def test_watch_on_a_compiled_model(race, benchmark):
    model = small_t5()
    model.compile(backend="eager" if benchmark.disabled else "inductor")
    step = Stepper(model, token_ids(benchmark))
    step.bare(), step.watched()
    result = race(step.watched, {"no monitor": step.bare}, 31, self_timed=True, seconds=40)
    result.takes("watch, compiled T5 step", "no monitor", at_most=1.05)


def test_watch_under_ddp(race, benchmark):
    from tests.ranks import started

    ids = token_ids(benchmark, rows=2)

    def step(watched):
        state = vars(pystate.PartialState())
        if "benchmark" not in state:
            state["benchmark"] = Stepper(torch.nn.parallel.DistributedDataParallel(small_t5()), ids)
        pystate.PartialState().wait_for_everyone()
        return state["benchmark"].watched() if watched else state["benchmark"].bare()

    with started(2) as ranks:
        ranks.run(step, False, seconds=300), ranks.run(step, True)
        peers = {"no monitor": lambda: max(ranks.run(step, False))}
        result = race(lambda: max(ranks.run(step, True)), peers, 31, self_timed=True, seconds=45)
    result.takes("watch, T5 step on 2 DDP ranks", "no monitor", at_most=1.05)
