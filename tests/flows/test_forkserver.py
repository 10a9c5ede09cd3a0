import os

import pytest

from rollyard.flows.groups.forkserver import open_forkserver
from tests.support.sites import until


def tell_the_wait_policy(send):
    send(os.environ.get("OMP_WAIT_POLICY"))


@pytest.mark.parametrize(("given", "expected"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_a_member_s_idle_threads_sleep_unless_the_user_says_otherwise(given, expected, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if given:
        monkeypatch.setenv("OMP_WAIT_POLICY", given)
    with open_forkserver([]) as forkserver:
        forkserver.await_imports()
        forkserver.start("member", tell_the_wait_policy)
        assert until(lambda: next(forkserver.messages(), None), "a message") == ("member", expected)
