"""Fused attention in plain torch, with the outputs and the refusals of the real kernels."""

import torch

_ALIGNMENT_BYTES = 16
_TOKENS_PER_BLOCK = 32


def efficient(q, k, v, bias, wants_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    out, log_sums, seed = _forward(q, k, v, bias, dropout_p, is_causal, scale)
    # The real kernel pads with +inf: see "Calculate logsumexp" in torch's kernel_forward.h.
    log_sums = torch.constant_pad_nd(log_sums, (0, -q.shape[2] % _TOKENS_PER_BLOCK), torch.inf)
    return out, log_sums if wants_sums else log_sums[..., :0], seed, seed.clone()


def efficient_backward(
    grad, q, k, v, bias, out, log_sums, seed, _, dropout_p, wanted, is_causal=False, *, scale=None
):
    saved = out, log_sums, seed
    *grads, of_bias = _backward(grad, q, k, v, bias, saved, dropout_p, is_causal, scale)
    return *grads, of_bias if wanted[3] else None


def flash(q, k, v, dropout_p=0.0, is_causal=False, _=False, *, scale=None):
    out, log_sums, seed = _forward(q, k, v, None, dropout_p, is_causal, scale)
    return out, log_sums, None, None, q.shape[2], k.shape[2], seed, seed.clone(), q.new_empty(0)


def flash_backward(grad, q, k, v, out, log_sums, *rest, scale=None):
    dropout_p, is_causal, seed, _ = rest[4:]
    return _backward(grad, q, k, v, None, (out, log_sums, seed), dropout_p, is_causal, scale)[:3]


KERNELS = {
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
}


def _forward(q, k, v, bias, dropout_p, is_causal, scale):
    wide_q, k, v = _widened(q, k, v)
    scores, seed = _scores(wide_q, k, bias, is_causal, scale), _new_seed(q.device, dropout_p)
    log_sums = scores.logsumexp(-1)
    log_sums = log_sums.masked_fill(log_sums == -torch.inf, 0)
    out = ((scores - log_sums[..., None]).exp() * _kept(scores, dropout_p, seed)) @ v
    return out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), log_sums, seed


def _backward(grad, q, k, v, bias, saved, dropout_p, is_causal, scale):
    out, log_sums, seed = saved
    (wide_q, wide_k, wide_v), grad = _widened(q, k, v), grad.float()
    scores = _scores(wide_q, wide_k, bias, is_causal, scale)
    weights = (scores - log_sums[..., : q.shape[2], None]).exp()
    kept, scale = _kept(weights, dropout_p, seed), scale or q.shape[-1] ** -0.5
    of_scores = weights * (grad @ wide_v.mT * kept - (grad * out).sum(-1, True))
    wide = of_scores @ wide_k * scale, of_scores.mT @ wide_q * scale, (weights * kept).mT @ grad
    grads = [
        of_heads.unflatten(1, (operand.shape[1], -1)).sum(2).to(operand.dtype)
        for of_heads, operand in zip(wide, (q, k, v), strict=True)
    ]
    return *grads, of_scores.to(q.dtype)


def _widened(q, k, v):
    """In fp32, and with the keys and values repeated for each query head."""
    if q.dtype == torch.float64:
        raise RuntimeError("Only fp32, half & bf16 supported at the moment")
    return [x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v)]


def _scores(q, k, bias, is_causal, scale):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        steps = [step for size, step in zip(bias.shape, bias.stride(), strict=True) if size > 1]
        if any(step * bias.itemsize % _ALIGNMENT_BYTES for step in steps[:-1]):
            raise RuntimeError("attn_bias is not correctly aligned")
        scores = scores + bias
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return scores


def _new_seed(device, dropout_p):
    if not dropout_p:
        return torch.tensor(0, device="cpu")
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.tensor((generator.initial_seed() + offset) % 2**62, device="cpu")


def _kept(like, dropout_p, seed):
    if not dropout_p:
        return 1
    generator = torch.Generator(like.device).manual_seed(int(seed))
    return torch.empty_like(like).bernoulli_(1 - dropout_p, generator=generator) / (1 - dropout_p)
