"""Environments and hooks that are defined in `__main__`, with no source file, as in a notebook."""

import json
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import cloudpickle
import pytest

import rollyard
import rollyard.flows.pipeline  # in a test, this import of Prefect would remove caplog's handler
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable import main_code
from rollyard.envs.portable.main_code import MainCode
from rollyard.tasks.config.callables import by_name
from rollyard.tasks.config.players import player_name
from rollyard.tasks.dependencies.env_dependencies import variable_checksums
from rollyard.tasks.players.policy_sources import find_policy_source
from tests.support.pipelines import ENVS, ROOT, TOY

CELL = """
import dataclasses, enum, functools, threading
import gymnasium as gym, numpy as np

GAIN, NAMES, TABLE, LOCK = 2.0, {"ab", "cd", "ef"}, np.arange(3), "no lock"

class Mode(enum.Enum):
    EASY = 1

@dataclasses.dataclass
class Rules:
    limit: int = 10
    def allows(self, x): return x < self.limit

RULES = Rules()

@functools.lru_cache
def cost(x): return x * GAIN

class Base(gym.Env):
    action_space = gym.spaces.Discrete(2)
    render_mode = None
    width = 3
    @property
    def area(self): return self.width ** 2
    @staticmethod
    def clip(x): return min(x, 7)

class Env(Base):
    def __init__(self, size=5, *, shape=lambda x: x + 1):
        super().__init__()
    def step(self, action):
        costs = [cost(x) for x in TABLE if RULES.allows(x)]
        return costs, Mode.EASY, NAMES, LOCK, action in {"a", "b"}

def unused(): return 1

make = functools.partial(Env, size=6)
"""
SHOP = f"""
from {ENVS} import Walk

BONUS, PRICES, UNSEEN, RARE, visits = 0.0, [1.0], [1.0], 1, []

class Shop(Walk):
    built = 0
    def __init__(self):
        super().__init__()
        Shop.built += 1
    def step(self, action):
        observation, reward, *rest = super().step(action)
        visits.append(action)
        jackpot = UNSEEN[0] * RARE if reward > 1e9 else 0
        return observation, reward * PRICES[0] + BONUS + jackpot, *rest
"""


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Runs code in a new `__main__`."""
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(source):
        exec(textwrap.dedent(source), vars(main))
        return main

    return run


def checksums(main):
    code = MainCode({"make": main.make})
    return code.checksums() | code.variable_checksums()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("x * GAIN", "x + GAIN", "cost"),
        ("x < self", "x <= self", "Rules"),
        ("width = 3", "width = 4", "Base"),
        ("** 2", "** 3", "Base"),
        ("min(x, 7)", "min(x, 8)", "Base"),
        ("size=5", "size=4", "Env"),
        ("x + 1", "x + 2", "Env"),
        ("size=6", "size=7", "make"),
        ("2.0", "2.5", "GAIN"),
        ('"ef"', '"eg"', "NAMES"),
        ("arange(3)", "arange(4)", "TABLE"),
        ("Rules()", "Rules(11)", "RULES"),
        ("Discrete(2)", "Discrete(3)", "Base.action_space"),
        ("EASY = 1", "EASY = 2", "Mode._member_map_"),
        ("return 1", "return 2", None),
        ("class Env", "# A comment\n\nclass Env", None),
        ("def unused", "Base.action_space.sample()\ndef unused", None),
    ],
)
def test_an_edit_changes_the_checksum_of_what_was_edited(cell, old, new, named):
    before = checksums(cell(CELL))
    assert CELL.count(old) == 1
    after = checksums(cell(CELL.replace(old, new)))
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert f"__main__:{named}" in changed if named else not changed


def test_a_variable_that_cannot_be_pickled_is_no_error(cell):
    assert "__main__:LOCK" in checksums(cell(CELL.replace('"no lock"', "threading.Lock()")))


def test_checksums_are_the_same_after_a_restart_and_in_a_process_that_is_sent_the_code(cell):
    main = cell(CELL.replace("@functools.lru_cache\n", ""))
    Path("sent").write_bytes(cloudpickle.dumps({"make": main.make}))
    script = """
import json, sys
from rollyard.envs.portable import builder, main_code
def show():
    code = main_code.MainCode({"make": builder.find_callable("__main__:make", "env.id")})
    print(json.dumps(code.checksums() | code.variable_checksums()))
main_code.receive(open("sent", "rb").read())
show()
exec(sys.argv[1])
show()
"""
    program = [sys.executable, "-c", script, CELL.replace("@functools.lru_cache\n", "")]
    variables = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output(program, env=variables, text=True)
    assert [*map(json.loads, printed.splitlines())] == [checksums(main)] * 2


def test_a_variable_counts_as_an_edit_if_it_is_a_number_or_changes_the_play(cell, run, caplog):
    def again(**options):
        return run("env.id=__main__:Shop", "steps=400", name="shop", **options)

    cell(SHOP)
    first = again()
    assert again() == first and "Changed" not in caplog.text  # despite `visits` and `built`
    cell("RARE = 2")
    with pytest.raises(rollyard.InputError, match=r"last ran: __main__:RARE\."):
        again()
    cell("RARE, UNSEEN[0] = 1, 2.0")
    assert again() == first and "__main__:UNSEEN. Its recorded episodes play as" in caplog.text
    cell("UNSEEN[0], PRICES[0] = 1.0, 2.0")
    with pytest.raises(
        rollyard.InputError, match="__main__:PRICES, and so what __main__:Shop does"
    ):
        again()
    cell("PRICES[0], BONUS = 1.0, 100.0")
    accepted = again(accept_changes=True)
    assert accepted.mean_return > first.mean_return + 99 and not accepted.exact
    assert again() == accepted


def test_a_module_that_a_cell_uses_is_tracked_and_must_be_imported_again(cell, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tariffs", None)
    del sys.modules["tariffs"]
    Path("tariffs.py").write_text("def bonus(): return 0.0\n")
    definition = "from tariffs import bonus\n" + SHOP.replace("+ BONUS", "+ bonus()")
    cell(definition)
    run("env.id=__main__:Shop", "steps=400")
    Path("tariffs.py").write_text("def bonus(): return 0.0  # edited\n")
    for _ in range(2):
        with pytest.raises(rollyard.InputError, match="tariffs was edited after the notebook"):
            run("env.id=__main__:Shop", "steps=400")
    cell(definition)
    with pytest.raises(rollyard.InputError, match=r"last ran: tariffs\.py\."):
        run("env.id=__main__:Shop", "steps=400")


def test_an_edited_hook_is_noticed(cell, run):
    hook = "LIMIT = 1\nclass Hook:\n    def after_update(self, run): run.record('x', LIMIT)\n"
    run({"train.hooks": [cell(hook).Hook]}, "steps=400")
    for old, new, named in [("'x'", "'y'", "Hook"), ("= 1", "= 2", "LIMIT")]:
        with pytest.raises(rollyard.InputError, match=f"The hook of .* __main__:{named}\\."):
            run({"train.hooks": [cell(hook.replace(old, new)).Hook]}, "steps=400")


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("START_TIME", "8.5", "9.5", True),
        ("T0", "20.0", "21.0", True),
        ("HERTZ", "time.time() // 1", "2.4e9", True),
        ("N_SERVERS", "200", "300", True),
        ("CREDIT_LIMIT", "500", "600", True),
        ("GHOST_SPEED", "0.5", "0.6", True),
        ("TOKEN_PRICES", "[100]", "[200]", True),
        ("DB", "{'password': 'hunter2', 'month': 3}", "{'password': 'hunter2', 'month': 4}", True),
        (
            "DB",
            "{'password': 'hunter2', 'pin': 1234}",
            "{'password': 'hunter3', 'pin': 4321}",
            False,
        ),
        ("DB", "'pg://ann:hunter2@db/shop'", "'pg://ann:hunter3@db/shop'", False),
        ("MY_PASS", "'abc'", "'abd'", False),
        ("API_KEY", "b'abc'", "b'abd'", False),
        ("PIN_CODE", "1234", "4321", False),
        ("SIM_PORT", "5555", "5556", False),
        ("began", "time.time() // 1 + 0.1234", "time.time() // 1 + 0.4321", False),
        ("t0", "12.345678", "23.456789", False),
    ],
)
def test_settings_count_whatever_their_names_and_secrets_and_clocks_do_not(
    cell, name, old, new, counts
):
    found = []
    for value in (old, new):
        main = cell(f"import time\n{name} = {value}\ndef make(): return {name}")
        found.append((checksums(main), variable_checksums(EnvConfig(id="__main__:make"))))
    assert [one != other for one, other in zip(*found, strict=True)] == [counts] * 2


@pytest.mark.parametrize(
    ("name", "value", "counts"),
    [
        ("N_SERVERS", "200", True),
        ("MONTH", "2024-03", True),
        ("DB_PASSWORD", "123456", False),
        ("SIM_TOKEN", "123456", False),
        ("SIM_TOKEN", "letmein", False),
    ],
)
def test_a_number_in_a_process_variable_counts_unless_it_gives_access(
    monkeypatch, name, value, counts
):
    monkeypatch.setenv(name, value)
    env = EnvConfig(id=f"{ENVS}:Walk", kwargs={"x": f"${{env:{name}}}"})
    assert bool(variable_checksums(env)) == counts


def test_a_hooks_other_variables_make_further_training_inexact_but_not_its_log(cell, run, caplog):
    main = cell("""
        START_LEVEL, LEVELS, log = 1, [1, 2], []
        class Hook:
            def after_update(self, run): log.append(START_LEVEL + LEVELS[0])
    """)

    def train(steps):
        return run({"train.hooks": [main.Hook]}, f"steps={steps}", name="hooked")

    train(200)
    assert train(300).exact and main.log and "Changed" not in caplog.text
    main.START_LEVEL = 2
    with pytest.raises(rollyard.InputError, match=r"The hook of .* __main__:START_LEVEL\."):
        train(400)
    main.START_LEVEL, main.LEVELS[0] = 1, 5
    assert train(400).inexact_reasons == ["it resumed with a change in: __main__:LEVELS"]


def test_a_controllers_settings_are_part_of_the_run_and_its_state_is_not(cell, run):
    main = cell("""
        LEAD_TIME, GAINS, seen = 1, [1], {"calls": 0}
        def act(observation):
            seen["calls"] += 1
            return LEAD_TIME * GAINS[0]
    """)

    def train():
        return run({"prefill.policy": main.act}, "steps=200", name="shown")

    assert train() == train()
    for edit, named in [("LEAD_TIME = 2", "LEAD_TIME"), ("LEAD_TIME, GAINS[0] = 1, 2", "GAINS")]:
        cell(edit)
        with pytest.raises(rollyard.InputError, match=f"since it began: __main__:{named}\\."):
            train()


def test_a_groups_member_finds_the_controller_that_it_was_sent(cell):
    main = cell("def act(observation): return 2")
    checksum = find_policy_source("__main__:act", None).checksum
    main_code.receive(cloudpickle.dumps({"act": vars(main).pop("act")}))
    assert find_policy_source("__main__:act", None).checksum == checksum


def test_a_name_stands_only_for_its_own_object_or_a_cells_newer_definition(cell):
    source = """
        import functools
        def make(): pass
        def delayed(function): return functools.wraps(function)(lambda: function())
        @delayed
        def decorated(): pass
        class Maker:
            def make(self): pass
            @classmethod
            def usual(cls): pass
    """
    main = cell(source)
    for given in (main.make, main.decorated, main.Maker, main.Maker.usual):
        name = f"__main__:{given.__qualname__}"
        assert by_name({"env.id": given}) == {"env.id": name} and player_name(given) == name
    for given, words in [
        (main.delayed(main.make), "a wrapper around make"),
        (main.Maker().make, "the method Maker.make of an instance"),
    ]:
        for naming in (player_name, lambda given: by_name({"env.id": given})):
            with pytest.raises(rollyard.InputError, match=words):
                naming(given)
    old = [main.make, main.Maker]
    cell(source)
    assert by_name({"ids": old}) == {"ids": ["__main__:make", "__main__:Maker"]}
    with pytest.raises(rollyard.InputError, match="Cannot play make"):
        player_name(old[0])


def test_a_registered_entry_point_in_main_is_tracked(cell, run):
    cell(SHOP + "import gymnasium as gym\ngym.register('InMain-v0', '__main__:Shop')")
    run("env.id=InMain-v0", "steps=400")
    cell(SHOP.replace("1e9", "2e9"))
    with pytest.raises(rollyard.InputError, match=r"last ran: __main__:Shop\."):
        run("env.id=InMain-v0", "steps=400")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env.id": lambda: None}, "env.id: give a class or function that is defined at the top"),
        ({"env.id": "__main__:Gone"}, "Gone is not defined in this process"),
        ({"env": {"kwargs": {"f": len}}}, r"env\.kwargs\.f"),
    ],
)
def test_what_has_no_name_is_refused(cell, store, config, message):
    with pytest.raises(rollyard.InputError, match=message):
        rollyard.run({"env.id": f"{ENVS}:Walk"}, config, *TOY[1:], store=store)
