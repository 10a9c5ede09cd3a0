"""Comparing a group's runs with their checksums."""

from rollyard.tasks.groups.group import Group
from rollyard.tasks.records.manifests import RunManifest
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.verification import Findings, verify


def verify_group(group: Group) -> Findings:
    members = group.members()
    runs = [run for _, run in members if isinstance(run, Run)]
    missing = {member.folder: run for member, run in members if isinstance(run, str)}
    if _is_starting(group, runs):
        missing = {name: why for name, why in missing.items() if _is_damaged(group, name)}
    found = [verify(run) for run in runs]
    problems = [problem for findings in found for problem in findings.problems]
    problems += [f"{name}: {reason}" for name, reason in missing.items()]
    return Findings(files=sum(findings.files for findings in found), problems=problems)


def _is_starting(group: Group, runs: list[Run]) -> bool:
    """A group lists its members first, then creates and queues each, and only then starts one."""
    heads = filter(None, (run.log.head for run in runs))
    has_started = any(head.status != "queued" and head.time > group.state.time for head in heads)
    return group.state.is_live and not has_started


def _is_damaged(group: Group, name: str) -> bool:
    """Whether a member that had no readable run was created, and still has none."""
    is_created = bool({RunManifest.filename, "log"} & set((group.store / name).names()))
    return is_created and name in group.missing()
