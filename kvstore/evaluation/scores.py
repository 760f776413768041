"""How far one measurement is from that of an exact cache."""

from dataclasses import dataclass

import numpy as np
import torch

from kvstore.evaluation.measure import Measurement


@dataclass(frozen=True)
class Scores:
    """Plain numbers, ready for JSON."""

    kl: float  # nats a token, from the exact distribution
    answer_kl: float  # the same on the tokens of the answers; 0 without questions
    perplexity: float
    perplexity_rise_percent: float
    top1_agreement: float
    facts_found: int
    facts_lost: int  # found with the exact cache only
    used_bytes: int
    original_bytes: int
    prompt_seconds: float
    prompt_tokens_per_second: float
    decode_tokens_per_second: float
    decode_spread: tuple[float, float]  # its quartiles
    prompt_read_share: float
    decode_read_share: float
    found: list[bool]  # in the order of the trial's depths
    kl_by_token: list[float]

    @property
    def marks(self) -> str:
        return "".join("+" if hit else "-" for hit in self.found)

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.5f}  perplexity {self.perplexity:.3f} ({self.perplexity_rise_percent:+.2f}%)  "
            f"top-1 {self.top1_agreement:.1%}" + (f"  facts {self.facts_found:2} {self.marks}" if self.found else "")
        )


def _log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(dim=1)


def _divergence(q: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """Of the log-probabilities `q` from the exact ones, `p`."""
    return (p.exp() * (p - q)).where(p > -torch.inf, 0).sum(dim=1)  # some models rule tokens out


def compare(ours: Measurement, exact: Measurement) -> Scores:
    """Score `ours`. With `exact` twice, this gives the exact cache's own figures."""
    if ours.trial != exact.trial:
        raise ValueError("the two measurements are of different trials")
    targets = torch.tensor(ours.trial.continuation[1:])[:, None].split([len(run) for run in ours.logits])
    runs = []
    for our_logits, exact_logits, ids in zip(ours.logits, exact.logits, targets, strict=True):
        q, p = _log_probabilities(our_logits), _log_probabilities(exact_logits)
        runs.append(
            torch.stack(
                [_divergence(q, p), -q.gather(1, ids)[:, 0], -p.gather(1, ids)[:, 0], q.argmax(1) == p.argmax(1)]
            )
        )
    kl, loss, exact_loss, agrees = torch.cat(runs, dim=1).double()
    answers = [
        _divergence(*map(_log_probabilities, pair))
        for pair in zip(ours.answer_logits, exact.answer_logits, strict=True)
    ]
    slow, median, fast = (1 / np.percentile(ours.decode_steps_seconds, [75, 50, 25])).tolist()
    return Scores(
        kl=float(kl.mean()),
        answer_kl=float(torch.cat(answers).mean()) if answers else 0.0,
        perplexity=float(loss.mean().exp()),
        perplexity_rise_percent=100 * float((loss - exact_loss).mean().expm1()),
        top1_agreement=float(agrees.mean()),
        facts_found=sum(ours.found),
        facts_lost=sum(by_exact and not by_us for by_exact, by_us in zip(exact.found, ours.found, strict=True)),
        used_bytes=ours.used_bytes,
        original_bytes=ours.original_bytes,
        prompt_seconds=ours.prompt_seconds,
        prompt_tokens_per_second=len(ours.trial.document) / ours.prompt_seconds,
        decode_tokens_per_second=median,
        decode_spread=(slow, fast),
        prompt_read_share=ours.prompt_read_share,
        decode_read_share=ours.decode_read_share,
        found=ours.found,
        kl_by_token=kl.tolist(),
    )
