"""Results about groups, as data for `--json` and for people."""

import textwrap
from collections.abc import Sequence
from typing import Any

import yaml
from rich.text import Text

from rollyard.cli import layout
from rollyard.cli.layout import View
from rollyard.core.credentials import masked
from rollyard.core.errors import Cancelled, RollyardError, may_pass
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.requests import label
from rollyard.tasks.groups.summary import GroupFailed, GroupSummary, causes, summarize_group
from rollyard.tasks.planning import observation_scaling


def summary(group: GroupSummary, with_causes: bool = True) -> View:
    facts = [
        ("group", group.group),
        ("status", f"{group.status}; {_count(group)} runs have completed"),
        ("report", group.report),
    ]
    rows = [
        [
            run.run,
            label(run.overrides, run.seed),
            run.status,
            f"{run.steps:,}",
            layout.number(run.mean_return),
        ]
        for run in group.runs
    ]
    rows += [[name, "", "missing", "", ""] for name in group.missing]
    means = [
        [
            label(recipe.overrides) or "all",
            f"{recipe.completed} of {recipe.seeds}",
            layout.number(recipe.mean_return),
        ]
        for recipe in group.recipes
    ]
    parts = [
        layout.facts(facts),
        layout.table(["run", "member", "status", "steps", "return"], rows),
        layout.table(["recipe", "seeds", "mean return"], means),
    ]
    failed = causes([run for run in group.runs if run.status == "failed"], group.missing)
    if with_causes and (cause := "\n".join(failed) or group.error):
        parts.append(Text(cause))
    return group.model_dump(mode="json"), Text("\n\n").join(parts)


def unfinished(
    plan: GroupPlan, error: BaseException, fresh: bool
) -> tuple[dict[str, Any], str, Text]:
    """What is known of a group that an error ended, how to go on, and its members if all ended."""
    try:
        group = summarize_group(plan.group)
    except RollyardError:  # the store is the trouble, or the group had not been created yet
        group = None
    again = f"Run the same command again{' without --fresh' if fresh and group else ''}"
    if group and isinstance(error, GroupFailed):
        data, text = summary(group, with_causes=False)
        return data, f"{again} to retry only those.", text
    advice = f"{again} to resume." if may_pass(error) or isinstance(error, Cancelled) else ""
    if group:
        advice = f"{_count(group)} runs of {group.group} have completed. {advice}".strip()
    return group.model_dump(mode="json") if group else {"group": plan.group.name}, advice, Text()


def details(group: Group) -> View:
    data, text = summary(summarize_group(group))
    return {**data, **group.state.model_dump(mode="json", include={"config"})}, text


def listed(runs: View, groups: Sequence[GroupSummary]) -> View:
    data, text = runs
    rows = [
        [group.group, group.status, _count(group), layout.time(group.updated)] for group in groups
    ]
    if rows:
        text += Text("\n\n") + layout.table(["group", "status", "completed", "updated"], rows)
    brief = [
        group.model_dump(mode="json") | {"runs": [run.run for run in group.runs]}
        for group in groups
    ]
    return {**data, "groups": brief}, text


def checked(plan: GroupPlan) -> View:
    """For people, the findings are comments, so that the whole output is a config file."""
    runs = [
        {
            "run": its.run.name,
            "would": its.action,
            "seed": member.seed,
            "overrides": member.overrides,
            "entries": observation_scaling.entries(its.config.agent, its.spaces),
            "config": its.config.plain(),
        }
        for member, its in plan.members
    ]
    rows = [[its.run.name, label(m.overrides, m.seed), its.action] for m, its in plan.members]
    action = "report" if not plan.pending else "start" if plan.is_new else "resume"
    findings = {"group": plan.group.name, "uri": plan.group.folder.uri, "would": action}
    lines = "".join(f"{key}: {value}\n" for key, value in findings.items())
    lines += layout.table(["run", "member", "would"], rows).plain + "\n"
    listed = [
        e
        for _, its in plan.members
        for e in observation_scaling.entries(its.config.agent, its.spaces)
    ]
    lines += "".join(f"{line}\n" for line in dict.fromkeys(observation_scaling.entry_lines(listed)))
    config = masked(plan.config)
    text = textwrap.indent(lines, "# ") + yaml.safe_dump(
        config, sort_keys=False, allow_unicode=True
    )
    return {**findings, "runs": runs, "config": config}, Text(text.rstrip())


def _count(group: GroupSummary) -> str:
    completed = sum(run.status == "completed" for run in group.runs)
    return f"{completed} of {len(group.runs) + len(group.missing)}"
