"""Comparing a group's runs with their checksums."""

from rollyard.tasks.groups.records import Group
from rollyard.tasks.runs.verification import Findings, verify


def verify_group(group: Group) -> Findings:
    found = [verify(run) for run in group.runs()]
    problems = [problem for findings in found for problem in findings.problems]
    problems += [f"{name}: {reason}" for name, reason in group.missing().items()]
    return Findings(files=sum(findings.files for findings in found), problems=problems)
