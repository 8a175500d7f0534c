"""What routing means: the experts that a token's logits choose, their weights, and which choices count as ties."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from fp4tune.accuracy import Expected
from fp4tune.codegen.operands import Arguments
from fp4tune.families.step.linear16 import affine
from fp4tune.families.step.norm import normalized
from fp4tune.lazy_torch import Tensor, torch

_SCORE_ERROR = 2.0**-16  # relative, of an exponential in float32


class Rule(NamedTuple):
    """What the tensors of a call do not tell. As text, it is the call's layout."""

    top: int
    groups: int
    top_groups: int
    scoring: str
    renormalize: bool
    float32_logits: bool
    gemma: bool

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: object) -> Rule:
        top, groups, top_groups, scoring, *switches = str(text).split(" ")
        return cls(int(top), int(groups), int(top_groups), scoring, *(each == "True" for each in switches))


class Routing(NamedTuple):
    """What `route` gives. `x` and `residual` are those that it was passed, unless it added and normalized them."""

    ids: Tensor
    weights: Tensor
    x: Tensor
    residual: Tensor | None


def unpacked(result: Tensor, x: Tensor, top: int, normalizes: bool) -> Routing:
    """Views of the kernel's one output, which holds the norm and the sum if it made them, the weights, and the ids."""
    start = x.numel() if normalizes else 0
    weights, ids = (result[start:] if normalizes else result).view(2, *x.shape[:-1], top).unbind()
    rows = result[:start].view(x.dtype).view(2, *x.shape).unbind() if normalizes else (x, None)
    return Routing(ids.view(torch.int32), weights, *rows)


class Router:
    """The float64 arithmetic of one call. Given a lower and an upper bound of the logits, it bounds what follows."""

    def __init__(self, arguments: Arguments) -> None:
        self.x, self.router, self.bias, self.correction, padding, self.residual, self.norm_weight = arguments.inputs
        (self.scale, self.eps), self.rule = arguments.factors, Rule.parse(arguments.layout)
        self.padding = torch.zeros(1, 1, dtype=torch.bool, device=self.x.device) if padding is None else padding
        self.logits_dtype = torch.float32 if self.rule.float32_logits else self.x.dtype

    def result(self) -> Tensor:
        """The output that a kernel gives, but for ties."""
        both = None if self.residual is None else self._norm(rounds=True).exact.to(self.x.dtype)
        logits = self._rounded(affine(self.x if both is None else both[0], self.router, self.bias).exact)
        scores, keys = self._scores(logits, logits)
        keys = keys.nan_to_num()
        groups = _best(self._group_keys(keys), self.rule.top_groups)
        is_open = torch.zeros_like(keys[:, : self.rule.groups], dtype=torch.bool).scatter(1, groups, True)
        ids = _best(keys.where(self._spread(is_open), -math.inf), self.rule.top)
        weights, padding = self._weights(scores, scores, ids).float(), self.padding.view(-1, 1)
        parts = (*([] if both is None else [both]), weights.masked_fill(padding, 0), ids.masked_fill(padding, -1).int())
        return torch.cat([part.flatten().view(torch.int32) for part in parts]).view(torch.float32)

    def mismatch(self, result: Tensor) -> str | None:
        """How a kernel's output is wrong. Its routing is judged on its own norm, once that has passed."""
        rule, got = self.rule, unpacked(result.to(self.x.device), self.x, self.rule.top, self.residual is not None)
        if got.residual is not None and (fault := self._norm().mismatch(torch.stack((got.x, got.residual)))):
            return f"in the norm and the sum, {fault}"
        given, weights = got.ids.view(-1, rule.top).long(), got.weights.view(-1, rule.top).double()
        ids, logits = given.clamp(0, len(self.router) - 1), affine(got.x, self.router, self.bias)
        low, high = self._rounded(logits.exact - logits.slack), self._rounded(logits.exact + logits.slack)
        low_scores, low_keys = self._scores(low, high, -_SCORE_ERROR)
        high_scores, high_keys = self._scores(high, low, _SCORE_ERROR)

        chosen = torch.zeros_like(low, dtype=torch.bool).scatter(1, ids, True)
        used = chosen.unflatten(1, (rule.groups, -1)).any(-1)
        low_groups, high_groups = self._group_keys(low_keys), self._group_keys(high_keys)
        may_be_open = (low_groups[:, None] > high_groups[..., None]).sum(-1) < rule.top_groups
        is_open = used | ((high_groups[:, None] >= low_groups[..., None]).sum(-1) <= rule.top_groups)
        passed_over = low_keys.where(self._spread(is_open) & ~chosen, -math.inf).amax(-1, keepdim=True)
        ends = self._weights(low_scores, high_scores, ids), self._weights(high_scores, low_scores, ids)
        right = (weights - (ends[0] + ends[1]) / 2).abs() <= (ends[1] - ends[0]).abs() / 2 + 2.0**-120
        right &= (high_keys.gather(1, ids) >= passed_over) & ~(used & ~may_be_open).any(-1, keepdim=True)
        right &= used.sum(-1, keepdim=True) <= rule.top_groups
        right |= ~(low + high).isfinite().all(-1, keepdim=True)  # such a token needs only valid ids
        right &= (given == ids) & (chosen.sum(-1, keepdim=True) == rule.top)
        wrong = ~torch.where(self.padding.view(-1, 1), (given == -1) & (weights == 0), right).all(-1)
        if not wrong.any():
            return None
        at = int(wrong.nonzero()[0])
        first = f"token {at} has the experts {given[at].tolist()} and the weights {weights[at].tolist()}"
        return f"{int(wrong.sum())} of {len(wrong)} tokens are routed wrongly; {first}"

    def _norm(self, *, rounds: bool = False) -> Expected:
        return normalized(self.x, self.residual, self.norm_weight, self.eps, gemma=self.rule.gemma, rounds=rounds)

    def _rounded(self, logits: Tensor) -> Tensor:
        return logits.float().to(self.logits_dtype).double()

    def _scores(self, logits: Tensor, rivals: Tensor, error: float = 0) -> tuple[Tensor, Tensor]:
        """The scores, and the keys by which experts are chosen. Without a correction, logits rank as scores do."""
        softmax = self.rule.scoring == "softmax"
        scores = ((logits - rivals.logsumexp(-1, keepdim=True)).exp() if softmax else logits.sigmoid()) * (1 + error)
        if self.correction is None:
            return scores, logits
        return scores, scores + self.correction + error / 64 * self.correction.abs()

    def _group_keys(self, keys: Tensor) -> Tensor:
        """A group counts by its best expert or, with a correction, by its best two."""
        grouped = keys.unflatten(1, (self.rule.groups, -1))
        return grouped.topk(min(1 if self.correction is None else 2, grouped.shape[-1])).values.sum(-1)

    def _spread(self, of_groups: Tensor) -> Tensor:
        return of_groups.repeat_interleave(len(self.router) // self.rule.groups, 1)

    def _weights(self, scores: Tensor, rivals: Tensor, ids: Tensor) -> Tensor:
        total = rivals.gather(1, ids).sum(-1, keepdim=True)
        return self.scale * scores.gather(1, ids) / (total.where(total > 0, 1) if self.rule.renormalize else 1)


def _best(keys: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


@dataclass(frozen=True)
class ExpectedRouting(Expected):
    """Where logits tie within their error, several results are right, so no bound on each element would do."""

    router: Router

    def finite_in(self, dtype: torch.dtype) -> bool:
        return True  # the words are not all floats

    def mismatch(self, result: Tensor) -> str | None:
        return self.router.mismatch(result) if result.shape == self.exact.shape else super().mismatch(result)
