import time

import numpy as np
import pytest

from pystate import patch_transformers

pytest.importorskip("transformers")
pytest.importorskip("accelerate")


@pytest.mark.parametrize(("labels", "batches", "target"), [(37, 2000, 4), (9, 500, None)])
def test_predict(race, benchmark, tmp_path, labels, batches, target):
    from tests.tagging import make_trainer

    trainer = make_trainer(tmp_path, 10 if benchmark.disabled else batches, labels, width=128)
    trainer.predict(trainer.eval_dataset[:80])
    outputs = []

    def predict():
        start = time.perf_counter()
        outputs.append(trainer.predict(trainer.eval_dataset).predictions)
        return time.perf_counter() - start

    def patched():
        with patch_transformers():
            return predict()

    # One round, since the peer's takes minutes.
    result = race(patched, {"unpatched": predict}, rounds=1, self_timed=True)
    assert np.array_equal(*outputs)
    work = f"patched Trainer.predict, BERT-tiny, {batches:,} batches, {labels} labels"
    result.faster(work, "unpatched", at_least=target)
    if target:
        result.draw("Trainer.predict, 2,000 batches")
