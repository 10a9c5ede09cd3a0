"""What the commands print about groups of runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from rollyard.cli import printing
from rollyard.cli.printing import Output
from rollyard.core.errors import Cancelled, RollyardError, may_pass
from rollyard.core.secret_detection import masked
from rollyard.tasks.config.merging import expanded, merged
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_summary import GroupFailed, GroupSummary, causes, summarize_group
from rollyard.tasks.groups.request import label
from rollyard.tasks.groups.search_summary import summarize_search
from rollyard.tasks.runs.run_summary import LIST_COLUMNS, RunSummary, columns, list_row

if TYPE_CHECKING:
    from rollyard.tasks.groups.group_plan import GroupPlan


def summary(group: GroupSummary, with_causes: bool = True) -> Output:
    facts = [
        ("group", group.group),
        ("status", f"{group.status}; {_completed(group)} runs have completed"),
        ("report", group.report),
    ]
    rows = [[run.run, label(run.overrides, run.seed), *columns(run)] for run in group.runs]
    rows += [[name, "", "missing", "", ""] for name in group.missing]
    means = [
        [
            label(recipe.overrides) or "all",
            f"{recipe.completed} of {recipe.seeds}",
            printing.number(recipe.mean_return),
        ]
        for recipe in group.recipes
    ]
    parts = [
        printing.facts(facts),
        printing.table(["run", "member", "status", "steps", "return"], rows),
        printing.table(["recipe", "seeds", "mean return"], means),
    ]
    failed = causes([run for run in group.runs if run.status == "failed"], group.missing)
    if with_causes and (cause := "\n".join(failed) or group.error):
        parts.append(Text(cause))
    return Output(group.model_dump(mode="json"), printing.paragraphs(*parts))


def search_summary(group: Group) -> Output:
    """Once there is a winner, the text is its whole config, with the result as comments."""
    search = summarize_search(group)
    text = printing.paragraphs(printing.facts(search.facts()), printing.table(*search.table()))
    if search.best is not None:
        untuned = {k: v for k, v in group.state.config.items() if k != "search"}
        config = masked(merged(untuned, expanded(search.best, "best")))
        advice = (
            "This output is the winner's config, for `rollyard run`. To save it:\n"
            f"rollyard show {search.group} > best.yaml"
        )
        text = printing.config_file(config, [text.plain, "", advice])
    return Output(search.model_dump(mode="json"), text)


def unfinished(plan: "GroupPlan", error: BaseException, fresh: bool) -> tuple[Output, str]:
    """The state of a group that an error ended, and advice on how to go on."""
    try:
        group = summarize_group(plan.group)
    except RollyardError:  # the store is the trouble, or the group had not been created yet
        group = None
    again = f"Run the same command again{' without --fresh' if fresh and group else ''}"
    if group and isinstance(error, GroupFailed):
        skip = " To give a trial up, add search.skip=[NUMBER]." if plan.search else ""
        return summary(group, with_causes=False), f"{again} to retry only those.{skip}"
    advice = f"{again} to resume." if may_pass(error) or isinstance(error, Cancelled) else ""
    if group:
        advice = f"{_completed(group)} runs of {group.group} have completed. {advice}".strip()
    data = group.model_dump(mode="json") if group else {"group": plan.group.name}
    return Output(data, Text()), advice


def details(group: Group) -> Output:
    data, text = search_summary(group) if group.state.search else summary(summarize_group(group))
    return Output({**data, **group.state.model_dump(mode="json", include={"config"})}, text)


def listing(runs: Sequence[RunSummary], groups: Sequence[GroupSummary]) -> Output:
    """Runs, and then groups. In the text, a search's row stands for its many completed runs."""
    searches = [group for group in groups if any(run.is_trial for run in group.runs)]
    folded = {run.uri for group in searches for run in group.runs if run.status == "completed"}
    run_rows = [list_row(run) for run in runs if run.uri not in folded]
    rows = [
        [group.group, group.status, _completed(group), printing.time(group.updated)]
        for group in groups
    ]
    table = printing.table(["group", "status", "completed", "updated"], rows)
    brief = [
        group.model_dump(mode="json") | {"runs": [run.run for run in group.runs]}
        for group in groups
    ]
    data = {"runs": [run.model_dump(mode="json") for run in runs], "groups": brief}
    return Output(data, printing.paragraphs(printing.table(LIST_COLUMNS, run_rows), table))


def check(plan: "GroupPlan") -> Output:
    """In the text, the findings are comments, so that the whole output is a config file."""
    from rollyard.tasks.planning import scaling_summary

    runs, rows, entries = [], [], []
    for member, run_plan in plan.members:
        own_entries = scaling_summary.entries(run_plan.config.agent, run_plan.spaces)
        entries += own_entries
        rows.append([run_plan.run.name, label(member.overrides, member.seed), run_plan.action])
        runs.append(
            {
                "run": run_plan.run.name,
                "would": run_plan.action,
                "seed": member.seed,
                "overrides": member.overrides,
                "entries": own_entries,
                "config": run_plan.config.plain(),
            }
        )
    action = "report" if not plan.pending else "start" if plan.is_new else "resume"
    findings = {"group": plan.group.name, "uri": plan.group.folder.uri, "would": action}
    lines = [
        *(f"{key}: {value}" for key, value in findings.items()),
        printing.table(["run", "member", "would"], rows).plain,
        *dict.fromkeys(scaling_summary.entry_lines(entries)),
    ]
    config = masked(plan.config)
    return Output({**findings, "runs": runs, "config": config}, printing.config_file(config, lines))


def _completed(group: GroupSummary) -> str:
    completed = sum(run.status == "completed" for run in group.runs)
    return f"{completed} of {len(group.runs) + len(group.missing)}"
