"""The optimiser loop: accumulate an objective's gradients over micro-batches and ranks, then update.

An objective gives a sum, and the weight that it is summed over. Gradients are divided by the whole step's weight only
at the end, so the update does not depend on how the rows were split.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from looplm.model.carry import CarryModule
from looplm.model.layers import Assembly, Part
from looplm.train.muon import Muon
from looplm.train.ranks import Ranks, whole
from looplm.train.sharding import Shards

BETAS = (0.8, 0.95)
# For a trained model. A block's output is added to the state, but a carry's map replaces the state, and is not behind a
# norm. At the blocks' rate a few steps undo a model that starts as the identity there, as a retrofit does.
CARRY_BOOST = 0.05


class Score(NamedTuple):
    total: Tensor  # the loss, summed
    weight: Tensor  # what it is summed over, such as the number of targets
    metrics: dict[str, Tensor]  # sums too, of one number or a list


type Objective = Callable[[Any, Any], Score]  # of the model and a batch
type Metrics = dict[str, Any]


class Diverged(ArithmeticError):
    """A loss, a metric or a gradient is not finite. The update was not made."""


class _Scorer(nn.Module):
    """DDP and FSDP see only what passes through `forward`, so the objective runs inside it."""

    def __init__(self, model: Assembly) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[Assembly], Score]) -> Score:
        return score(self.model)


class Learner:
    """Trains the parameters of `model` that require a gradient. They stay float32, whatever `dtype` products use."""

    def __init__(
        self,
        model: Assembly,
        ranks: Ranks | None = None,
        *,
        muon: bool = True,
        dtype: torch.dtype = torch.float32,
        shard: bool = False,
        table_boost: float = 1.0,
        carry_boost: float = 1.0,
    ) -> None:
        """Without `ranks` the model stays on its device.

        `table_boost` multiplies the rate of the embedding, and `carry_boost` that of the matrices in a loop's carry.
        """
        self.model = model
        self.ranks = ranks or Ranks(device=next(model.parameters()).device)
        self.dtype = dtype
        self.scorer: nn.Module = _Scorer(model)
        self.shards: Shards | None = None
        if shard and self.ranks.count > 1:
            self.shards = Shards(self.scorer, self.ranks, dtype)
        else:
            self.scorer.to(self.ranks.device)
            if self.ranks.count > 1:  # truncation and gate-only stages leave some parameters without a gradient
                self.scorer = DistributedDataParallel(self.scorer, find_unused_parameters=True)
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.optimizers = self._optimizers(muon, table_boost, carry_boost)

    def _optimizers(self, muon: bool, table_boost: float, carry_boost: float) -> list[torch.optim.Optimizer]:
        """Muon for the blocks' matrices, and AdamW for the rest, in groups by their rate and whether they decay."""
        model = self.model
        places = {name: (part, attribute) for name, part, attribute in model.places()}  # a tied table is a head
        in_carries = {part for carry in model.modules() if isinstance(carry, CarryModule) for part in carry.modules()}
        for_muon = []
        groups: dict[tuple[float, bool], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            part, attribute = places[name]
            if attribute not in part.matrices:
                is_table = part is model
                boost = table_boost if is_table else part.slowed.get(attribute, 1)
                groups[boost, is_table].append(parameter)
            elif muon and part is not model.head and not part.precise:
                for_muon.append(parameter)
            else:
                groups[carry_boost if part in in_carries else 1, True].append(parameter)
        settings = [{"params": own, "boost": boost, "decays": decays} for (boost, decays), own in groups.items()]
        adamw = torch.optim.AdamW(settings or [{"params": []}], betas=BETAS, eps=1e-10, fused=True)
        for parameter in chain.from_iterable(groups.values()):  # now, so that a save can be read into it
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adamw.state[parameter] = {"step": torch.zeros((), device=self.ranks.device), **moments}
        return [adamw, Muon(for_muon, self.dtype)]

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes. Writing into them restores it."""
        tensors = {f"parameter/{name}": parameter.detach() for name, parameter in self.parameters.items()}
        for optimizer in self.optimizers:
            for name, parameter in self.parameters.items():
                tensors |= {f"{key}/{name}": value for key, value in optimizer.state.get(parameter, {}).items()}
        return tensors

    def step(
        self, objective: Objective, batches: Sequence[Any], lr: float, weight_decay: float = 0.0, clip: float = 1.0
    ) -> Metrics:
        """One update from the mean loss of all ranks' `batches`. Every rank must bring as many."""
        self.scorer.train()
        self.scorer.zero_grad()
        sums: dict[str, Tensor] = {}
        with self._working_copies():
            for index, batch in enumerate(batches, 1):
                with self._synchronising(index == len(batches)):
                    self._score(objective, batch, sums).backward()
        metrics = self._means(sums)
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        scale = self.ranks.count / max(metrics["weight"], 1e-9)  # the ranks have averaged their sums
        norm = scale * float(whole(nn.utils.get_total_norm(gradients)))
        if not math.isfinite(norm):
            raise Diverged
        torch._foreach_mul_(gradients, scale * min(1.0, clip / (norm + 1e-9)))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group.update(lr=lr * group.get("boost", 1), weight_decay=weight_decay * group.get("decays", True))
            optimizer.step()
        self.scorer.zero_grad()
        return metrics | {"gradient_norm": norm}

    def measure(self, objective: Objective, batches: Iterable[Any]) -> Metrics:
        """The same means in eval mode, with no update."""
        self.scorer.eval()
        sums: dict[str, Tensor] = {}
        with torch.no_grad(), self._working_copies():
            for batch in batches:
                self._score(objective, batch, sums)
        return self._means(sums)

    def _score(self, objective: Objective, batch: Any, sums: dict[str, Tensor]) -> Tensor:
        total, weight, metrics = self.scorer(lambda model: objective(model, batch))
        for name, value in {"objective": total, "weight": weight, **metrics}.items():
            home = "cpu" if self.ranks.device.type == "mps" else self.ranks.device  # MPS has no float64
            sums[name] = sums.get(name, 0) + value.detach().to(home).double()
        return total

    def _means(self, sums: dict[str, Tensor]) -> Metrics:
        flat = self.ranks.sum(torch.cat([value.flatten() for value in sums.values()])).cpu()
        if not flat.isfinite().all():
            raise Diverged
        totals = dict(zip(sums, flat.split([value.numel() for value in sums.values()]), strict=True))
        weight = float(totals["weight"])
        means = {name: (total / max(weight, 1e-9)).view(sums[name].shape).tolist() for name, total in totals.items()}
        return means | {"weight": weight}

    def _synchronising(self, now: bool) -> AbstractContextManager[None]:
        return self.scorer.no_sync() if isinstance(self.scorer, DistributedDataParallel) and not now else nullcontext()

    @contextmanager
    def _working_copies(self) -> Iterator[None]:
        """Stand a copy in `dtype` before each matrix: one cast serves all its visits, and all micro-batches."""
        if self.shards:  # FSDP casts as it gathers
            with self.shards.gathering():
                yield
            return
        parts = [part for part in self.model.modules() if isinstance(part, Part)]
        places = [(part, name) for part in parts for name in part.matrices if getattr(part, name).dtype != self.dtype]
        for part, name in places:
            vars(part)[name] = getattr(part, name).to(self.dtype)
        try:
            yield
        finally:
            for part, name in places:
                del vars(part)[name]
