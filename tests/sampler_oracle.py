"""The sampler chain in float64: transformers' processors where it has them, or else the plain formula."""

import numpy as np
import torch
from transformers import generation


def softmax(scores):
    return torch.tensor(scores).double().softmax(-1).numpy()


def log_softmax(scores):
    return torch.tensor(scores).double().log_softmax(-1).numpy()


def processed(processor, scores, history=(0,)):
    return processor(torch.tensor([list(history)]), torch.tensor(scores[None]))[0].numpy()


def penalised(scores, history, s):
    if not (s.repetition_range or s.frequency_penalty or s.presence_penalty):
        return processed(generation.RepetitionPenaltyLogitsProcessor(s.repetition_penalty), scores, history)
    sustain, decay, weights = s.repetition_range or len(history), s.repetition_decay, {}
    for age, token in enumerate(history[::-1][: sustain + decay]):
        weights.setdefault(token, []).append(1 if age <= sustain else 1 - (age - sustain) / decay)
    for token, (latest, *others) in weights.items():
        factor = 1 + (s.repetition_penalty - 1) * latest
        scores[token] = scores[token] / factor if scores[token] > 0 else scores[token] * factor
        scores[token] -= s.presence_penalty * latest + s.frequency_penalty * (latest + sum(others))
    return scores


def dry(scores, history, s, breakers):
    history, longest = history[-s.dry_range :], {}
    for end, token in enumerate(history):
        length = 0
        while length < end and history[end - 1 - length] == history[-1 - length] not in breakers:
            length += 1
        if length >= s.dry_allowed_length and token not in breakers:
            longest[token] = max(length, longest.get(token, 0))
    for token, length in longest.items():
        scores[token] -= s.dry_multiplier * s.dry_base ** (length - s.dry_allowed_length)
    return scores


def adjusted(scores, history, s, breakers=()):
    scores = penalised(np.array(scores, float), history, s)
    for token, amount in (s.logit_bias or {}).items():
        scores[token] += amount
    scores[list(s.banned_tokens or ())] = -np.inf
    if s.allowed_tokens is not None:
        scores[~np.isin(np.arange(len(scores)), s.allowed_tokens)] = -np.inf
    return dry(scores, history, s, breakers) if s.dry_multiplier else scores


def at_least(scores, probability):
    p = softmax(scores)
    return np.where(p >= min(probability, p.max()), scores, -np.inf)


def tail_free(scores, z):
    order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
    if len(order) >= 3:
        curvature = abs(np.diff(softmax(scores)[order], 2))
        scores[order[(np.cumsum(curvature) / curvature.sum() <= z).sum() + 1 :]] = -np.inf
    return scores


def dynamic_temperature(scores, s):
    p = softmax(scores[np.isfinite(scores)])
    disorder = torch.special.entr(torch.tensor(p)).sum().item() / np.log(len(p)) if len(p) > 1 else 1
    return s.dynatemp_low + (s.dynatemp_high - s.dynatemp_low) * disorder**s.dynatemp_exponent


def xtc(p, s, protected):
    top = [token for token in np.argsort(-p) if p[token] >= s.xtc_threshold and token not in protected]
    without = p.copy()
    without[top[:-1]] = 0
    return (1 - s.xtc_probability) * p + s.xtc_probability * without / without.sum()


def distribution(logits, history, s, *, breakers=(), protected=(), state=None):
    """The probability with which each token is drawn, under a resolved `Sampling`."""
    scores = adjusted(logits, history, s, breakers)
    if s.smoothing_factor:
        real = np.isfinite(scores)
        d, f, c = scores[real] - scores.max(), s.smoothing_factor, s.smoothing_curve
        scores[real] = -f * d**2 * (3 - c) / 2 + f * d**3 * (c - 1) / 2
    if not s.temperature_last:
        scores = processed(generation.TemperatureLogitsWarper(float(s.temperature)), scores)
    if s.top_k:
        scores = processed(generation.TopKLogitsWarper(s.top_k), scores)
    if s.top_p < 1:
        scores = processed(generation.TopPLogitsWarper(s.top_p), scores)
    scores = at_least(scores, s.top_a * softmax(scores).max() ** 2)
    scores = processed(generation.MinPLogitsWarper(s.min_p), scores)
    if s.tfs < 1:
        scores = tail_free(scores, s.tfs)
    if s.typical_p < 1:
        scores = processed(generation.TypicalLogitsWarper(s.typical_p), scores)
    if s.mirostat_tau:
        scores = at_least(scores, 2 ** -(2 * s.mirostat_tau if state is None else state))
    if s.dynatemp_high > s.dynatemp_low:
        scores = scores / dynamic_temperature(scores, s)
    elif s.temperature_last:
        scores = scores / s.temperature
    return xtc(softmax(scores), s, protected)
