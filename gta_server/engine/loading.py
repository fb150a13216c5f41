"""Builds an engine from the operator's settings."""

from gta_server.engine.engine import Engine
from gta_server.gate.loading import load_gate
from gta_server.gate.phrases import PhraseFiles
from gta_server.models.language_model import LanguageModel
from gta_server.models.linear import Backend
from gta_server.models.threads import on_passing_thread
from gta_server.settings import ModelSettings, Policy
from gta_server.steering.loading import load_steering


def load_engine(settings: ModelSettings, policy: Policy) -> Engine:
    return on_passing_thread(lambda: _load(settings, policy))


def _load(settings: ModelSettings, policy: Policy) -> Engine:
    phrases = PhraseFiles(settings.allow_list, settings.deny_list)
    model = LanguageModel(settings.model, Backend.choose(settings.device, settings.precision))
    gate = load_gate(settings)
    return Engine(model, gate, load_steering(model, gate, settings), policy, phrases)
