"""Builds an engine from the operator's settings."""

from multiprocessing.pool import ThreadPool
from pathlib import Path

from gta_server.engine.engine import Engine
from gta_server.errors import SetupError
from gta_server.gate.loading import load_gate
from gta_server.gate.phrases import PhraseFiles
from gta_server.models.checkpoint import SHIPPED
from gta_server.models.language_model import LanguageModel
from gta_server.models.linear import Backend
from gta_server.settings import ModelSettings, Policy
from gta_server.steering.base import Resample, Steering
from gta_server.steering.gedi import GeDi
from gta_server.steering.guide import Guide

SHIPPED_GUIDE = SHIPPED / "gedi-gpt2.safetensors"


def load_engine(settings: ModelSettings, policy: Policy) -> Engine:
    # Each thread that runs torch keeps a team of OpenMP workers. With two teams alive, OpenMP lets
    # them sleep between operations, which halves the engine's speed. So this one's must end.
    with ThreadPool(1) as loader:
        return loader.apply(_load, (settings, policy))


def _load(settings: ModelSettings, policy: Policy) -> Engine:
    phrases = PhraseFiles(settings.allow_list, settings.deny_list)
    model = LanguageModel(settings.model, Backend.choose(settings.device, settings.precision))
    steering = load_steering(model, settings.guide)
    return Engine(model, load_gate(settings), steering, policy, phrases)


def load_steering(model: LanguageModel, guide_path: Path | None = None) -> dict[str, Steering]:
    """The methods that fit the model, the best first."""
    guide = Guide.load(guide_path or SHIPPED_GUIDE)
    if guide.base == model.transformer.fingerprint:
        return {"gedi": GeDi(model, guide), "resample": Resample()}
    if guide_path:
        raise SetupError(
            f"{guide_path} was trained for other weights than {model.name}; "
            f"make a guide with `gta train gedi --model {model.name}`"
        )
    return {"resample": Resample()}
