"""A strategy's options, from wherever they were given to the strategy and the recipe."""

import math
import shlex

import pytest

from helpers import small_plan
from psbench.bench import RunSettings
from psbench.bench.recipes import recipe
from psbench.bench.results import Entry, result_of
from psbench.cluster.hardware import Hardware
from psbench.cluster.simulated import simulate
from psbench.config import read_config
from psbench.errors import InputError
from psbench.runtime.placement import from_keywords
from psbench.runtime.settings import Settings
from psbench.strategies import STRATEGIES

NAME = f"{__name__}:Outside"
USUAL = {"columns": "a,b", "rate": 0.5, "staleness": 0.25, "layers": (1,), "limit": math.inf}


class Outside(STRATEGIES["single"]):
    defaults = USUAL


def stored_options_and_recipe(backend, name, text):
    def work(cluster):
        plan = small_plan(cluster, backend, strategies=name, strategy_options=text, geo_steps=10)
        placement = plan.place(name, STRATEGIES[name])
        entry = Entry(name=name, kind=placement.kind, placement=placement)
        options = result_of(entry, plan.settings, None, plan.metric).options
        return plan.settings.flat(), options, " ".join(shlex.split(recipe(plan, placement)[0]))

    return simulate(Hardware(ranks_per_node=2), work)[0]


def test_a_pair_overrides_its_flag_in_the_record_and_the_recipe(backend):
    config, options, line = stored_options_and_recipe(backend, "geo", "geo_steps=2")
    assert (config["geo_steps"], config["strategy_options"], options["geo_steps"]) == (2, None, 2)
    assert "--geo-steps 2" in line


def test_a_value_with_commas_survives_the_record_and_the_recipe(backend):
    config, options, line = stored_options_and_recipe(backend, NAME, "columns=user,item,rate=1")
    expected = USUAL | {"columns": "user,item", "rate": 1.0}
    assert options == expected | {"layers": "(1,)", "limit": "inf"}
    assert "--strategy-options columns=user,item,rate=1.0" in line
    assert RunSettings.of(**config).options_of(Outside) == expected


def test_keywords_reach_a_strategy_as_they_were_given():
    keywords = {"columns": "user,item=1", "rate": 2, "staleness": 0.75, "layers": (3, 4)}
    options = from_keywords(Outside, keywords)[2].options_of(Outside)
    assert options == USUAL | keywords
    assert type(options["rate"]) is float
    with pytest.raises(InputError, match="rate is 'fast', but it must be a number"):
        from_keywords(Outside, {"rate": "fast"})


def test_a_flag_leaves_a_foreign_option_of_its_name_alone_and_a_pair_sets_both():
    kinds = [Outside, STRATEGIES["ps-ssp"]]
    for given, expected in (
        ({"staleness": 5}, [0.25, 5]),
        ({"strategy_options": "staleness=1"}, [1, 1]),
    ):
        stored = Settings.of(**given).for_strategies(kinds).flat()
        assert [Settings.of(**stored).options_of(kind)["staleness"] for kind in kinds] == expected


def test_a_config_file_may_call_the_target_by_its_first_name(tmp_path):
    (tmp_path / "c.toml").write_text("target-auc = 0.7")
    assert read_config(tmp_path / "c.toml", RunSettings.declared()) == {"target": 0.7}
