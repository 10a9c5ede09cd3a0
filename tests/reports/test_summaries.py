"""The summaries that Prefect's UI shows."""

from markdown_it import MarkdownIt

from rollyard.tasks.reports import summaries
from tests.support.scored_runs import score_of, written


def test_a_run_leads_with_the_metric_that_chose_its_snapshot(store):
    run = written(store, "one", "evaluate.metric=cost", "env.metrics=[cost]", final=[9, 9, 10])
    assert summaries.of_run(run, None).headline.startswith("Mean cost -9.333 (95% interval")


def test_a_score_with_crashed_episodes_states_no_mean():
    summary = summaries.of_score(score_of([1, 2]).but(crashed=[3]), "")
    assert summary.headline == "No score: 1 of 3 episodes kept crashing the simulator."


def test_a_users_text_is_neither_markdown_nor_html(store):
    error = "a\n\n[link](http://localhost) <img src=x> **bold**"
    run = written(store, "one", status="failed", error=error)
    page = MarkdownIt().render(summaries.of_run(run, None).html(lambda file: None))
    assert page.startswith("<h2>Failed at step 400 of 400.</h2>")
    assert "a [link](http://localhost) &lt;img src=x&gt; **bold**" in page
