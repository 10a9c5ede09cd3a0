"""What the commands print about a search."""

from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.printing import Output
from rollyard.tasks.groups.search_summary import Retest, SearchSummary


def summary(search: SearchSummary) -> Output:
    bad = sum(bool(trial.failure) for trial in search.trials)
    cost = f"{len(search.trials)}, in {search.trial_steps:,} steps"
    facts = [
        ("search", search.group),
        ("status", search.status),
        ("trials", cost + (f"; {bad} diverged or had no score" if bad else "")),
        ("result", search.verdict()),
        ("report", search.report),
        ("error", search.error),
    ]
    header = ["on fresh seeds", search.metric, *(f"seed {seed}" for seed in search.seeds)]
    parts = [printing.facts(facts), printing.table(header, list(map(_row, search.retests)))]
    if search.best:
        comment = "# Paste these into your config, or save them in a file and name that after it."
        parts.append(Text(f"{comment}\n{search.best_as_yaml()}"))
    return Output(search.model_dump(mode="json"), printing.paragraphs(*parts))


def _row(retest: Retest) -> list[str]:
    return [retest.title, *(printing.number(x) or "none" for x in [retest.score, *retest.scores])]
