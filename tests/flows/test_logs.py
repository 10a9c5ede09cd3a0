"""What an environment prints on a pool."""

import pytest

from rollyard.flows.logs import logging_prints
from tests.support.pipelines import TOY, config_of


@pytest.fixture
def config(caplog):
    caplog.set_level("INFO", "rollyard")
    return config_of(*TOY, {"env.kwargs.licence": "${env:LICENCE}"})


def test_lines_beyond_the_limit_reach_the_pools_output_and_none_is_lost(config, caplog, capfd):
    with logging_prints(config):
        print("\n".join(map(str, range(1002))))
        print("unfinished", end="")
    assert caplog.messages[:-1] == list(map(str, range(1000)))
    assert capfd.readouterr().out == "1000\n1001\nunfinished\n"


def test_a_progress_display_without_newlines_is_not_held_back(config, caplog):
    with logging_prints(config):
        for _ in range(3000):
            print("\rworking", end="")
        assert len(caplog.messages) == 2


def test_a_variable_of_several_lines_is_redacted(config, caplog, monkeypatch):
    monkeypatch.setenv("LICENCE", licence := "made-up-first-line\nmade-up-second-line")
    with logging_prints(config):
        print("Using", licence)
    assert caplog.messages == ["Using ${env:LICENCE}"]


def test_printed_text_is_logged_in_a_form_that_any_handler_can_encode(config, caplog):
    with logging_prints(config):
        print("raw \0 \udcff bytes")
    assert caplog.messages == [r"raw \x00 \udcff bytes"]
