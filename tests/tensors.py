"""Independent references and an exact memory meter for tensor code."""

import gc
import math

import torch
from torch.profiler import ProfilerActivity, profile


def relative(got, expected):
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())


def tensor_peak(function):
    """The most bytes of CPU tensors that `function` holds at once."""
    gc.disable()  # or an earlier test's tensors could be freed meanwhile, and be subtracted
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            function()
    finally:
        gc.enable()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def head_inputs(tokens=23, width=16, vocab=700, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(tokens, width, generator=generator)
    weight = torch.randn(vocab, width, generator=generator) * 3 / width**0.5
    bias = torch.randn(vocab, generator=generator)
    targets = torch.randint(vocab, (tokens,), generator=generator)
    targets[::2] = (hidden @ weight.T + bias).argmax(1)[::2]  # some inside the top k, some not
    leaves = [t.to(device, dtype).requires_grad_() for t in (hidden, weight, bias)]
    return *leaves, targets.to(device)


def reference_logits(hidden, weight, bias=None, logit_scale=1.0, softcap=None, temperature=1.0):
    z = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double())) * logit_scale
    return (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature


def reference_stats(logits, targets, entropy="exact", k=0):
    """Log-probs and entropy straight from their definitions."""
    everything = torch.distributions.Categorical(logits=logits)
    logp = everything.log_prob(targets)
    if entropy == "topk":
        return logp, torch.distributions.Categorical(logits=logits.topk(k).values).entropy()
    if entropy == "topk_tail":
        p = everything.probs.sort(descending=True).values
        top, mass = p[:, :k], p[:, k:].sum(1)
        known = -(top * top.log()).sum(1)
        low = known - mass * top[:, -1].log()
        high = known + mass * (math.log(p.shape[1] - k) - mass.log())
        return logp, (low + high) / 2
    return logp, everything.entropy()
