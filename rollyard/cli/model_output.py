"""What the commands print about verdicts, models and their versions."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.printing import Output
from rollyard.core.secret_detection import masked
from rollyard.tasks.config.loading import validate
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.model_registry import Comparison, Model, Version
from rollyard.tasks.records.scores import mean_texts
from rollyard.tasks.registry import json_summaries
from rollyard.tasks.registry.promotion import PromotionResult

_MAIN_PACKAGES = ("rollyard", "python", "gymnasium", "keras", "numpy")


def comparison(stored: Stored[Comparison]) -> Output:
    data = json_summaries.of_comparison(stored.manifest.decision, stored)
    return Output(data, _verdict(data))


def promotion(result: PromotionResult, model: Model) -> Output:
    data = json_summaries.of_promotion(result, model)
    production = model.ref(model.production) if model.production else "none yet"
    again = "Recorded earlier; asking again does not change it." if result.repeated else None
    return Output(data, _verdict(data, ("note", again), ("production", production)))


def rollback(model: Model, withdrawn: Sequence[Version]) -> Output:
    assert model.production
    data = json_summaries.of_model(model) | {"withdrawn": [version.number for version in withdrawn]}
    names = ", ".join(map(model.ref, withdrawn)) or None
    facts = [("production", model.ref(model.production)), ("withdrawn", names)]
    return Output(data, printing.facts(facts))


def listing(models: Sequence[Model], store: str) -> Output:
    data = [json_summaries.of_model(model) for model in models]
    rows = [
        [model.name, str(row["production"] or ""), str(len(model.versions)), _time(row["updated"])]
        for model, row in zip(models, data, strict=True)
    ]
    table = printing.table(["model", "production", "versions", "updated"], rows)
    return Output({"models": data}, table or Text(f"There are no models in {store}."))


def history(model: Model) -> Output:
    versions = [json_summaries.of_version(model, version) for version in model.versions]
    events = json_summaries.history(model)
    version_rows = [
        [str(v["version"]), v["name"], f"{v['mean_return']:.5g}", _aliases(v)] for v in versions
    ]
    event_rows = [
        [_time(e["time"]), e["action"], e["subject"], str(e["production"] or ""), e["reason"]]
        for e in events
    ]
    text = printing.paragraphs(
        printing.table(["version", "from", "return", "aliases"], version_rows),
        printing.table(["time", "action", "policy", "production", "reason"], event_rows),
    )
    data = json_summaries.of_model(model) | {"versions": versions, "history": events}
    return Output(data, text)


def card(model: Model, version: Version) -> Output:
    data = json_summaries.card(model, version)
    git, packages, verdict = data["git"], data["packages"], data["promotion"]
    main = [f"{name} {packages[name]}" for name in _MAIN_PACKAGES if name in packages]
    beaten = verdict["incumbent"]
    lines = [
        ("version", model.ref(version)),
        ("aliases", _aliases(data) or None),
        ("from", data["name"]),
        ("parent", data["parent"]),
        ("commit", git and git["commit"] + (", with changes" if git["dirty"] else "")),
        ("packages", ", ".join(main) or None),
        ("weights", data["weights_sha256"]),
        ("snapshot", data["snapshot"]),
        ("onnx", data["onnx"]),
        ("beat", beaten and f"{beaten['name']} by {_gain(verdict)}"),
    ]
    config = masked(validate(data["config"]).learning_keys(defaults=False))
    scores = _scores("score", data["scores"])
    text = printing.paragraphs(printing.facts(lines), scores, printing.config_file(config))
    return Output(data, text)


def _verdict(data: dict[str, Any], *more: tuple[str, str | None]) -> Text:
    lines = [("verdict", data["verdict"]), ("reason", data["reason"]), ("gain", _gain(data))]
    lines.append(("range", data["range"] and "{:.5g} to {:.5g}".format(*data["range"])))
    lines.append(("changed", ", ".join(data["changed"]) or None))
    limits = [("limit", _limit(limit)) for limit in data["limits"]]
    text = printing.facts([*lines, *limits, *more, ("record", data["record"])])
    roles = [role for role in ("candidate", "incumbent") if data[role]]
    sides = {f"{role} {data[role]['name']}": data[role] for role in roles}
    return printing.paragraphs(_scores("policy", sides), text)


def _scores(title: str, scores: dict[str, dict[str, Any]]) -> Text:
    rows = []
    for name, score in scores.items():
        texts = mean_texts(score["metrics"], score["reported"])
        others = ", ".join(f"{key} {text}" for key, text in texts.items() if key != "return")
        mean_return = printing.mean(score["mean_return"], score["interval"])
        rows.append([name, str(score["episodes"]), mean_return, others])
    return printing.table([title, "episodes", "return", "means"], rows)


def _limit(limit: dict[str, Any]) -> str:
    bound = "" if limit["bound"] is None else f" (95% bound: {limit['bound']:.5g})"
    return f"{limit['name']} {limit['kind']} {limit['limit']:g}: {limit['status']}{bound}"


def _gain(verdict: dict[str, Any]) -> str | None:
    difference = verdict["difference"]
    return None if difference is None else printing.mean(difference, verdict["interval"])


def _aliases(version: dict[str, Any]) -> str:
    return "withdrawn" if version["withdrawn"] else ", ".join(version["aliases"])


def _time(text: str) -> str:
    return printing.time(datetime.fromisoformat(text))
