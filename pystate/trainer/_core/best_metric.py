"""Reads the result that a callback or a schedule monitors, and decides whether it has improved."""

import math
import re
import warnings

from pystate._common.checks import one_of
from pystate.trainer._core.context import Context
from pystate.trainer._core.status import epoch_results
from pystate.trainer._torch_lib.registry import unknown_name

_LOWER_IS_BETTER = re.compile(
    r"loss\w*|\w*loss(es)?|err\w*|\w*error|perplexity|ppl\w*|\w*mse|mse\w*|r?msle|n?mae\w*|[sw]?mape"
    r"|mase|[wcte]er|nll|b?ce|xent|crossentropy|kld?|divergence|distance|bp[bcd]|fid|kid|lpips|ece"
    r"|brier|crps|fpr|fnr|false|latency|drop|l[12]"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc\w*|f\d|fbeta|precision|recall|sensitivity|specificity|\w*auc|auroc|auprc|m?ap|m?iou|dice"
    r"|jaccard|\w*bleu|rouge\w*|meteor|chrf|em|match|r2|pearsonr?|spearmanr?|corr\w*|mcc|kappa|ndcg"
    r"|mrr|hits?|psnr|ssim|similarity|certainty|likelihood|reward|success"
)
# These words reverse the direction of some names ("neg_log_likelihood") but not of others
# ("negative_recall").
_NEGATIONS = {"neg", "negative"}


def monitored(ctx: Context, name: str | None, owner: str) -> float:
    """The current value of a result. The default is "val_loss", or "loss" without validation."""
    results = epoch_results(ctx)
    name = name or ("val_loss" if "val_loss" in results else "loss")
    if name not in results:
        raise ValueError(f"{owner}: {unknown_name('result', name, results)}")
    return results[name]


def check_monitor(ctx: Context, name: str | None, owner: str) -> None:
    """Reject a monitored name that cannot exist, as far as is known before any metric has run."""
    if name and name.startswith("val_") and not ctx.run.eval_provider:
        raise ValueError(f"{owner} monitors {name!r}, but train() was given no eval_dataset.")
    if name not in (None, "loss", "val_loss") and not ctx.run.metrics:
        raise ValueError(f"{owner}: {unknown_name('result', name, ['loss', 'val_loss'])}")


def known_mode(name: str | None) -> str | None:
    """Whether a result of this name is best at its "min" or its "max"; None if that is unknown."""
    words = _words_of(name)
    if _NEGATIONS.isdisjoint(words):
        return _mode_of_words(words)
    return "min" if "likelihood" in words else None


def choose_mode(mode: str | None, name: str | None, owner: str, remark: str = "") -> str:
    """The given mode, or the one that the name implies, or else a guess with a warning."""
    one_of(mode, f"{owner}: mode", ("min", "max", None))
    if chosen := mode or known_mode(name):
        return chosen
    guess = _mode_of_words(_words_of(name)) or "max"
    warnings.warn(
        f"{owner} does not know whether {name!r} is better high or low, and takes it as better "
        f'{"high" if guess == "max" else "low"}.{remark} Give it the mode "min" or "max".',
        stacklevel=3,
    )
    return guess


def improves(value: float, best: float | None, mode: str, margin: float = 0) -> bool:
    """Whether `value` beats `best` by more than `margin`. A NaN never does."""
    if best is None:
        return not math.isnan(value)
    return value < best - margin if mode == "min" else value > best + margin


def _words_of(name: str | None) -> list[str]:
    spaced = re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", name or "loss").lower()
    return re.findall(r"\b[a-z]\d|[a-z]+", re.sub(r"cross.entropy", "crossentropy", spaced))


def _mode_of_words(words: list[str]) -> str | None:
    """The mode of the last known word, as in "dice_loss".

    "score" counts only on its own, since some scores are better low.
    """
    for word in reversed(words):
        if _LOWER_IS_BETTER.fullmatch(word):
            return "min"
        if _HIGHER_IS_BETTER.fullmatch(word):
            return "max"
    return "max" if words in (["score"], ["val", "score"]) else None
