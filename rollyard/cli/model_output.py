"""What the commands print about verdicts, models and their versions."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from rich.text import Text

from rollyard.cli import printing
from rollyard.core.player_names import REF_PREFIX
from rollyard.envs.config import EnvConfig
from rollyard.tasks.config.loading import validate
from rollyard.tasks.config.merging import leaves
from rollyard.tasks.dependencies.changes_on_resume import listed
from rollyard.tasks.records.model_registry import LimitResult
from rollyard.tasks.records.scores import mean_texts
from rollyard.tasks.registry.summaries import (
    ComparisonSummary,
    ModelCard,
    ModelHistory,
    ModelList,
    PromotionSummary,
    RollbackSummary,
    ScoreSummary,
    VersionSummary,
)

_MAIN_PACKAGES = ("rollyard", "python", "gymnasium", "keras", "numpy")


def comparison(summary: ComparisonSummary, *more: tuple[str, str | None]) -> Text:
    lines = [("verdict", summary.verdict), ("reason", summary.reason), ("gain", _gain(summary))]
    lines.append(("range", "{:.5g} to {:.5g}".format(*summary.range) if summary.range else None))
    lines.append(("environment", _env(summary.env)))
    inputs = [f"{path} ({checksum[:8]})" for path, checksum in summary.inputs.items()]
    lines.append(("inputs", listed(inputs) if inputs else None))
    lines.append(("changed", ", ".join(summary.changed) or None))
    limits = [("limit", _limit(limit)) for limit in summary.limits]
    text = printing.facts([*lines, *limits, *more, ("record", summary.record)])
    roles = {"candidate": summary.candidate, "incumbent": summary.incumbent}
    sides = {f"{role} {side.name}": side for role, side in roles.items() if side}
    return printing.paragraphs(_scores("policy", sides), text)


def promotion(summary: PromotionSummary) -> Text:
    production = _ref(summary.model, summary.production) if summary.production else "none yet"
    again = "Recorded earlier; asking again does not change it." if summary.repeated else None
    advice = None
    if summary.candidate and summary.verdict != "promote":
        advice = (
            "A candidate gets one verdict, whatever gate.env and the other settings are later. To "
            "ask again, train a new one, with more steps, other data or another seed. Try the "
            "settings first with `rollyard compare`, which can be repeated."
        )
    return comparison(summary, ("note", again), ("next", advice), ("production", production))


def rollback(summary: RollbackSummary) -> Text:
    names = ", ".join(_ref(summary.model, number) for number in summary.withdrawn) or None
    production = _ref(summary.model, summary.production)
    return printing.facts([("production", production), ("withdrawn", names)])


def models(summary: ModelList | ModelHistory | ModelCard) -> Text:
    if isinstance(summary, ModelList):
        return _listing(summary)
    return _history(summary) if isinstance(summary, ModelHistory) else _card(summary)


def _listing(summary: ModelList) -> Text:
    rows = [
        [one.model, str(one.production or ""), str(one.version_count), _time(one.updated)]
        for one in summary.models
    ]
    table = printing.table(["model", "production", "versions", "updated"], rows)
    return table or Text(f"There are no models in {summary.store}.")


def _history(summary: ModelHistory) -> Text:
    versions = [
        [str(v.version), v.name, printing.number(v.mean_return), _aliases(v)]
        for v in summary.versions
    ]
    events = [
        [_time(e.time), e.action, e.subject, str(e.production or ""), e.reason]
        for e in summary.history
    ]
    return printing.paragraphs(
        printing.table(["version", "from", "return", "aliases"], versions),
        printing.table(["time", "action", "policy", "production", "reason"], events),
        printing.facts([("environment", _env(summary.env))]) if summary.env else None,
    )


def _card(card: ModelCard) -> Text:
    git, beaten = card.git, card.promotion.incumbent
    main = [f"{name} {card.packages[name]}" for name in _MAIN_PACKAGES if name in card.packages]
    lines = [
        ("version", _ref(card.model, card.version)),
        ("aliases", _aliases(card) or None),
        ("from", card.name),
        ("parent", card.parent),
        ("commit", f"{git['commit']}{', with changes' if git['dirty'] else ''}" if git else None),
        ("packages", ", ".join(main) or None),
        ("weights", card.weights_sha256),
        ("snapshot", card.snapshot),
        ("onnx", card.onnx),
        ("beat", f"{beaten.name} by {_gain(card.promotion)}" if beaten else None),
        ("judged in", _env(card.promotion.env)),
    ]
    config = printing.config_file(validate(card.config).learning_keys(defaults=False))
    return printing.paragraphs(printing.facts(lines), _scores("score", card.scores), config)


def _env(env: dict[str, Any] | None) -> str | None:
    """Its id, and the keys that shape its episodes."""
    if env is None:
        return None
    keys = leaves(EnvConfig.model_validate(env).learning_keys(defaults=False))
    own = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in keys if k not in ("id", "count"))
    return " ".join([env["id"], *own])


def _scores(title: str, scores: Mapping[str, ScoreSummary]) -> Text:
    rows = []
    for name, score in scores.items():
        texts = mean_texts(score.metrics, score.reported)
        others = ", ".join(f"{key} {text}" for key, text in texts.items() if key != "return")
        mean = "" if score.mean_return is None else printing.mean(score.mean_return, score.interval)
        rows.append([name, str(score.episodes), mean, others])
    return printing.table([title, "episodes", "return", "means"], rows)


def _limit(limit: LimitResult) -> str:
    bound = "" if limit.bound is None else f" (95% bound: {limit.bound:.5g})"
    return f"{limit.name} {limit.kind} {limit.limit:g}: {limit.status}{bound}"


def _gain(verdict: ComparisonSummary) -> str | None:
    difference = verdict.difference
    return None if difference is None else printing.mean(difference, verdict.interval)


def _ref(model: str, version: int | None) -> str:
    return f"{REF_PREFIX}{model}@{version}"


def _aliases(version: VersionSummary) -> str:
    return "withdrawn" if version.withdrawn else ", ".join(version.aliases)


def _time(text: str) -> str:
    return printing.time(datetime.fromisoformat(text))
