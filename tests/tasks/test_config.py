import functools

import pytest

import rollyard
from rollyard.core.errors import DamagedError, InputError
from rollyard.extending import Adapts, AgentConfig, StepsOwnEnvs
from rollyard.tasks.config.loading import preset_description, presets, validate
from tests.support.pipelines import config_of

CLEAN = "env:\n  id: CartPole-v1\nagent:\n  kind: ppo\n  learning_rate: 0.0001\nsteps: 1000000\n"
DOTTED = "env.kwargs" + ".a" * 3000
BASE = ["env.id=CartPole-v1", "agent.kind=ppo", "steps=5000"]


@pytest.fixture
def file(tmp_path):
    def write(content, name="config.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "1.0E-4"),
        CLEAN.replace("0.0001", "'1e-4'"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "'1e6'"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("1000000", "01000000"),
        CLEAN.replace("ppo", "PPO"),
        CLEAN.replace(
            "ppo", "ppo\n  activation: Tanh\n  target_kl: None\n  normalize_rewards: yes"
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # a comment\n\n"),
        CLEAN.replace("  learning_rate", "agent.learning_rate"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN + "evaluate:\ntrain:\n  # nothing yet\n",
        CLEAN.replace("v1\n", "v1\n  kwargs:\n  wrappers:\n"),
        f"---\n{CLEAN}---\n",
    ],
)
def test_yaml_as_people_type_it_means_what_they_meant(file, typed):
    assert config_of(file(typed)) == config_of(file(CLEAN, "clean.yaml"))


def test_arguments_for_the_environment_get_the_same_reading():
    kwargs = "{a: 1e-4, b: 010, c: 2026-01-02, d: '1e3', e: [1.5e3, null], on: off, f: 1:30}"
    read = config_of(*BASE, f"env.kwargs={kwargs}", "env.kwargs.g=.inf").plain()["env"]["kwargs"]
    assert read == {
        **{"a": 0.0001, "b": 10, "c": "2026-01-02", "d": "1e3", "e": [1500, None]},
        **{"on": False, "f": "1:30", "g": float("inf")},
    }


def test_files_merge_left_to_right_and_overrides_come_last(file):
    later = file("agent: {gamma: 0.5, n_epochs: 3}\nevaluate:\n")
    config = config_of("agent.gamma=0.7", "cartpole", later)
    assert (config.agent.gamma, config.agent.n_epochs, config.agent.n_steps) == (0.7, 3, 32)
    assert config.evaluate.every == 20_000


def test_an_empty_value_brings_the_default_back():
    assert config_of("cartpole", "agent.final_clip_range=null").agent.final_clip_range is None
    assert config_of("cartpole", "agent.n_steps=").agent.n_steps == 256


def test_anchors_and_merge_keys_work(file):
    text = CLEAN + "evaluate: &few {episodes: 3}\nrollout: {<<: *few, videos: 0}\n"
    assert config_of(file(text)).rollout.episodes == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.learning_rte=1", r"^agent.learning_rte: unknown key. Did you mean learning_rate\?"),
        ("stpes=1", r"^stpes: unknown key. Did you mean steps\?"),
        ("learning_rate=1", r"^learning_rate: unknown key. Did you mean agent.learning_rate\?"),
        ("evaluate.env.kwarg={}", r"^evaluate.env.kwarg: unknown key. Did you mean kwargs\?"),
        ("agent.kind=pop", "^agent.kind: unknown agent pop"),
        ("agent=ppo", "write agent.kind"),
        ("env=CartPole-v1", "Write env.id"),
        ("steps=many", "^steps: must be a valid integer; got 'many'"),
        ("steps=1500.5", "^steps: must be a valid integer"),
        ("steps=true", "^steps: cannot be true"),
        ("steps=1000", "^steps: 1000 leaves nothing to train on"),
        ("agent.gamma=1.5", "^agent.gamma: must be less than or equal to 1"),
        ("agent.learning_rate=.inf", "^agent.learning_rate: must be a finite number"),
        ("agent.net_arch=64", "^agent.net_arch: must be a list"),
        ("env.parallel=fork", "^env.parallel: must be 'none', 'thread' or 'process'"),
        ("env.kwargs={a: {1: 2}}", r"^env.kwargs.a.*1: keys must be text"),
        ("evaluate.metric=sucess", "^evaluate.metric: is not listed in env.metrics"),
        ("seed=[1", "The value of seed, line 1: not valid YAML"),
        ("cartpol", r"not a file, a preset or a key=value override. Did you mean cartpole\?"),
        ("shop:Shop", "For an environment, write env.id=shop:Shop.$"),
    ],
)
def test_bad_input_names_its_key_and_the_fix(override, message):
    with pytest.raises(InputError, match=message):
        config_of(*BASE, override)


class OutsideConfig(AgentConfig, StepsOwnEnvs, Adapts):
    """An outside agent that is only ever validated."""

    def unused(self, *arguments):
        raise NotImplementedError

    trainer = policy = steps_per_update = own_experience = evaluator = unused

    def forcing(self, subpolicy):
        raise InputError(f"there is no skill {subpolicy}.")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"train": {"resources": {"ranks": 2}}},
            "train.resources.ranks: this agent steps its own environments, and cannot use ranks. "
            "Use train.resources.env_runners.",
        ),
        (
            {"env": {"id": "ALE/Pong-v5", "lives": "lives"}},
            "env.lives: outside cannot use it. Set it to null.",
        ),
        ({"rollout": {"subpolicy": 3}}, "rollout.subpolicy: there is no skill 3."),
    ],
)
def test_a_refusal_is_true_of_an_outside_agent(keys, message):
    agent = OutsideConfig(kind="outside")
    with pytest.raises(InputError) as refusal:
        validate({"env": {"id": "CartPole-v1"}, "agent": agent, "steps": 5000, **keys})
    assert str(refusal.value) == message


@pytest.mark.parametrize("missing", BASE)
def test_a_missing_key_is_named(missing):
    with pytest.raises(InputError, match=f"^{missing.partition('=')[0]}:? is required"):
        config_of(*(source for source in BASE if source != missing))


def bomb(template):
    levels = [
        f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 25)
    ]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


BAD_FILES = {
    "repeated key": (CLEAN + "steps: 5\n", "line 7: the key steps repeats line 6"),
    "repeated section": (CLEAN + "env: {count: 2}\n", "the key env repeats line 1"),
    "repeated dotted key": (CLEAN + "agent.kind: ppo\n", "agent.kind is given twice"),
    "too large": (CLEAN + "#" * 2**20, "over the limit of 1 MiB"),
    "alias bomb": (bomb("[{}]"), "aliases expand"),
    "merge bomb": (bomb("{{<<: [{}]}}"), "aliases expand"),
    "cycle": ("a: &a [*a]", "an alias holds itself"),
    "too deep": ("a: " + "[" * 5000, "nested"),
    "too many dots": (f"? {DOTTED}\n: 1", "nested over 64 deep"),
    "tab": ("env:\n\tid: x\n", "line 2.*Indent with spaces"),
    "pasted space": (CLEAN.replace("kind: ", "kind:\xa0"), "non-breaking space"),
    "code": ("steps: !!python/object/apply:os.getpid []", "not valid YAML"),
    "latin-1": ("# café\n".encode("latin-1"), "not UTF-8"),
    "list": ("- cartpole\n", "must hold keys and values"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "several YAML documents"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named(file, content, message):
    with pytest.raises(InputError, match=f"config.yaml.*{message}"):
        config_of(file(content))


def holding_itself():
    kwargs = {}
    kwargs["again"] = [kwargs, kwargs]
    return {"env": {"kwargs": kwargs}}


TOO_DEEP = {
    "override": f"{DOTTED}=1",
    "mapping": {DOTTED: 1},
    "nested mapping": functools.reduce(lambda inner, _: {"env": inner}, range(3000), 1),
    "nested list": {"env.kwargs.a": functools.reduce(lambda inner, _: [inner], range(3000), 1)},
    "nested set": {"seed": functools.reduce(lambda inner, _: frozenset([inner]), range(3000), 1)},
    "cycle": holding_itself(),
    "sweep": {"sweep": {DOTTED: [1, 2]}},
    "grid": {"sweep": {"grid": {DOTTED: [1, 2]}}},
    "grid override": f"sweep.{DOTTED}=[1, 2]",
    "sets": {"sweep": [{DOTTED: 1}]},
}


@pytest.mark.parametrize("source", TOO_DEEP.values(), ids=TOO_DEEP)
def test_a_config_that_is_too_deep_is_refused_in_a_short_message(source, store):
    with pytest.raises(InputError, match="nested over 64 deep") as refusal:
        rollyard.run_group(*BASE, source, seeds=[0, 1], store=store)
    assert len(str(refusal.value)) < 250


@pytest.mark.parametrize(
    ("metrics", "reduction", "others"),
    [
        ("{cost: sum, wins: max}", "sum", {"wins": "max"}),
        ("{cost: {reduce: sum}, wins: max}", "sum", {"wins": "max"}),
        ("[cost, wins]", "last", {"wins": "last"}),
        ("cost", "last", {}),
    ],
)
@pytest.mark.parametrize(
    ("given", "changed"), [("env", "env"), ("env", "evaluate.env"), ("evaluate.env",) * 2]
)
def test_overriding_what_a_missing_metric_means_keeps_the_rest(
    metrics, reduction, others, given, changed
):
    config = config_of(*BASE, f"{given}.metrics={metrics}", f"{changed}.metrics.cost.missing=0")
    expected = {"cost": {"reduce": reduction, "missing": 0}, **others}
    assert config.evaluation_env.model_dump()["metrics"] == expected


def test_a_metric_with_dots_in_its_name_takes_an_override():
    config = config_of(*BASE, "env.metrics={kpi.sales: sum}", "env.metrics.kpi.sales.missing=0")
    assert config.env.model_dump()["metrics"] == {"kpi.sales": {"reduce": "sum", "missing": 0}}


def test_an_override_names_a_nested_metric_and_a_misspelt_setting_is_none():
    config = config_of(*BASE, "env.metrics={kpi.sales: max}", "env.metrics.kpi.sales=sum")
    assert config.env.model_dump()["metrics"] == {"kpi.sales": "sum"}
    with pytest.raises(InputError, match=r"reduse: unknown key\. Did you mean reduce"):
        config_of(*BASE, "env.metrics.cost.reduse=sum")
    with pytest.raises(InputError, match=r"For a nested info key, write kpi\.sales\."):
        config_of(*BASE, "env.metrics={kpi: {sales: sum}}")


def test_one_file_may_list_the_metrics_and_then_say_more_of_one():
    config = config_of(*BASE, {"env.metrics": ["cost", "wins"], "env.metrics.cost.reduce": "sum"})
    assert config.env.model_dump()["metrics"] == {"cost": "sum", "wins": "last"}
    with pytest.raises(InputError, match=r"env\.metrics\.cost\.reduce is given twice"):
        config_of(*BASE, {"env.metrics.cost": "max", "env.metrics.cost.reduce": "sum"})


def test_a_module_name_or_a_manifest_that_is_too_deep_is_refused(tmp_path, store):
    with pytest.raises(InputError, match="too many dots"):
        rollyard.run(*BASE, f"env.id={DOTTED}:make", store=store)
    (tmp_path / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(DamagedError, match="not a valid snapshot"):
        rollyard.load_policy(str(tmp_path), store=store)


def test_an_argument_that_is_named_metrics_is_replaced_as_any_other():
    config = config_of(*BASE, "env.kwargs.env.metrics=[a]", "env.kwargs.env.metrics.b=1")
    assert config.env.kwargs == {"env": {"metrics": {"b": 1}}}


def test_only_keys_that_affect_learning_are_marked_so():
    housekeeping = ["steps=9000", "env.parallel=thread", "evaluate.every=7", "train.keep=1"]
    assert config_of(*BASE, *housekeeping).learning_keys() == config_of(*BASE).learning_keys()
    changed = config_of(*BASE, "seed=1", "agent.gamma=0.99", "prefill.steps=5")
    assert changed.learning_keys(defaults=False) == {
        **{"env.id": "CartPole-v1", "agent.kind": "ppo", "seed": 1, "prefill.steps": 5}
    }


def test_every_preset_is_complete_and_survives_being_stored():
    assert set(presets()) == {
        *("acrobot", "atari", "cartpole", "halfcheetah", "hopper", "pendulum", "debug"),
        *("dreamer-cartpole", "dreamer-pendulum", "dreamer-dmc", "inverse-dmc", "tia-dmc"),
        *("dreamer-control", "dreamer-distractors", "tia-distractors"),
        *("sac-pendulum", "sac-plain", "sac-xqc", "dqn-cartpole", "dqn-lunarlander"),
        *("mlsh-bandits", "mlsh-fourrooms", "rllib-cartpole", "rllib-pendulum"),
        *("simple-spread", "tictactoe"),
    }
    for name, path in presets().items():
        config = config_of("tia-dmc", name) if name == "debug" else config_of(name)
        assert config_of(config.plain()) == config
        assert preset_description(path)[0].isupper()
