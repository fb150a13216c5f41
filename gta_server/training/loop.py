"""The optimisation loop that every trainer shares: schedule, progress and resuming."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from gta_server.errors import SetupError

CHECKPOINT_SECONDS = 60
WARMUP_SHARE = 0.03


def checkpoint_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.checkpoint")


def optimise(
    optimiser: torch.optim.Optimizer,
    loss_at: Callable[[int], Tensor],
    *,
    steps: int,
    checkpoint: Path,
    recipe: str,
) -> None:
    """Minimise `loss_at(step)`, carrying on from a checkpoint that has the same `recipe`."""
    parameters = [tensor for group in optimiser.param_groups for tensor in group["params"]]
    peak_rates = [group["lr"] for group in optimiser.param_groups]
    first = _resume(checkpoint, recipe, parameters, optimiser) if checkpoint.exists() else 0
    saved_at, mean_loss = time.monotonic(), None
    progress = tqdm(range(first, steps), "Training", initial=first, total=steps, mininterval=1)
    for step in progress:
        for group, peak in zip(optimiser.param_groups, peak_rates, strict=True):
            group["lr"] = peak * _rate_share(step, steps)
        loss = loss_at(step)
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        mean_loss = loss.item() if mean_loss is None else 0.98 * mean_loss + 0.02 * loss.item()
        progress.set_postfix(loss=f"{mean_loss:.4f}", refresh=False)
        if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            state = {"recipe": recipe, "step": step + 1, "parameters": parameters}
            partial = checkpoint.with_name(f"{checkpoint.name}.partial")
            torch.save(state | {"optimiser": optimiser.state_dict()}, partial)
            partial.replace(checkpoint)
            saved_at = time.monotonic()


def _rate_share(step: int, steps: int) -> float:
    """A short linear warm-up, then a linear decay."""
    return min((step + 1) / math.ceil(WARMUP_SHARE * steps), 1 - step / steps)


def _resume(
    checkpoint: Path, recipe: str, parameters: list[Tensor], optimiser: torch.optim.Optimizer
) -> int:
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if state["recipe"] != recipe:
        raise SetupError(
            f"{checkpoint} is from a run with other data or options; "
            "delete it, or choose another --output"
        )
    with torch.no_grad():
        for parameter, saved in zip(parameters, state["parameters"], strict=True):
            parameter.copy_(saved)
    optimiser.load_state_dict(state["optimiser"])
    return int(state["step"])
