"""What to buy. Speeds and needs are made up, so that the right answer is known."""

import json
from dataclasses import replace

import pytest

from helpers import invoke
from predict.test_predict import CTR, RECORD
from psbench.cluster.simulated.collectives import Profile
from psbench.errors import InputError
from psbench.predict.buying import Advice, RealJob
from psbench.predict.calibration import Step
from psbench.predict.learning import Factor
from psbench.predict.machines import candidates, read_machines
from psbench.predict.speed import Doubt, Forecast, Prediction
from psbench.report import advice as words

MACHINES = """
[[machine]]
name = "<b>ours"
owned = 4
cores = 2
memory = "100GB"
price = 0.5

[[machine]]
name = "GPU nodes"
most = 2
cores = 2
gpus = 1
gpu = "h100"
memory = "1TB"
price = 10
"""
JOB = RealJob(samples=3.6e9)


class Needs:
    def factor(self, strategy, batch, staleness, samples):
        return None if strategy == "geo" else Factor(1, 1 + staleness, 2 + 2 * staleness, False)

    def basis(self, samples):
        return ""


def machines(tmp_path, text=MACHINES):
    (path := tmp_path / "machines.toml").write_text(text, newline="")
    return read_machines(path)


@pytest.mark.parametrize("measured", ["price = 0.5", "price = 10"])
@pytest.mark.parametrize(("other", "slower"), [("1gbit", 80e6), ("8mbit", 8e6)])
def test_workers_and_servers_meet_on_the_slower_link(tmp_path, measured, other, slower):
    flags = "--operations", "allreduce", "--sizes", "64,1MB", "--repeats", 1
    invoke("comm", "--simulate", "nodes=2,bandwidth=80mbit", *flags, "--out", tmp_path / "s.json")
    text = MACHINES.replace("price", f'bandwidth = "{other}"\nprice')
    text = text.replace(f'bandwidth = "{other}"\n{measured}', f'profile = "s.json"\n{measured}')
    mixed = next(c for c in candidates(machines(tmp_path, text), 1e9) if c.spare != c.machine)
    profile = Profile.of(hardware := mixed.site.hardware)
    link = profile.applied_to(hardware) if profile else hardware
    assert link.bandwidth == pytest.approx(slower, rel=0.1)


def advice(tmp_path, job=JOB, servers_speed=0.5):
    """A node makes 100,000 samples a second, or a million with a GPU. The tables take 150 GB."""
    clusters, forecasts = list(candidates(machines(tmp_path), 150e9)), []
    for site, *_ in clusters:
        nodes, gpus = site.hardware.nodes, site.hardware.gpus_per_node
        sharded = Prediction(
            **{"strategy": "sharded", "workers": nodes, "servers": 0, "staleness": 0},
            **{"samples_per_s": nodes * (1e6 if gpus else 1e5), "doubts": {"step": Doubt(0.5, 1)}},
            **{"node_bytes": 0 if gpus else 150e9 / nodes, "gpu_bytes": gpus * 150e9 / nodes},
            **{"spare_node_bytes": 0, "network_share": 0, "update_samples": 1},
            **{"own_costs": True, "synchronous": True},
        )
        speed = 2 * servers_speed * sharded.samples_per_s
        served = replace(sharded, strategy="ps-async", servers=1, staleness=1, samples_per_s=speed)
        unknown = replace(served, strategy="geo", samples_per_s=1e9)
        predictions = [sharded, served, unknown]
        forecasts.append(Forecast(site=site, step=Step(1, 1, "cpu"), predictions=predictions))
    return Advice(job, CTR, Needs(), clusters, forecasts)


def test_the_choice_is_the_cheapest_that_fits_and_is_in_time(tmp_path):
    free = advice(tmp_path)
    assert (free.choice.machines, free.choice.prediction.strategy) == (("<b>ours",), "sharded")
    assert (free.choice.nodes, free.choice.hours, free.choice.cost) == (4, 2.5, 5)
    assert words.conclusions(free)[0] == (
        "Choose sharded on 4 of <b>ours: about 2.5 hours (1.2 to 5.0), for a cost of 5.0 "
        "(2.5 to 10)."
    )
    assert "If an hour of GPU nodes cost under 5.0, and not 10," in " ".join(words.changes(free))
    assert "no run shows the samples they need: geo" in " ".join(words.notes(free))
    hurried = advice(tmp_path, replace(JOB, deadline_s=2000))
    assert (hurried.choice.machines, hurried.choice.nodes) == (
        ("GPU nodes",),
        2,
    )  # one is too small
    assert next(words.changes(hurried)).startswith("It may miss the deadline")
    assert "on machines that you own is sharded on 4" in " ".join(words.conclusions(hurried))
    late = advice(tmp_path, replace(JOB, deadline_s=1))
    assert words.conclusions(late)[0].startswith("No cluster meets the deadline. The fastest is")


@pytest.mark.parametrize(("speed", "said"), [(0.5, "2.0 times the cost"), (0.97, "That is a tie")])
def test_servers_are_compared_with_the_winner(tmp_path, speed, said):
    lines = words.conclusions(advice(tmp_path, servers_speed=speed))
    [line] = [line for line in lines if line.startswith("The best with parameter servers is ps-a")]
    assert said in line


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    messy = MACHINES.replace("[machine]", "[Machine]").replace("memory", "Memory")
    messy = (
        messy.replace('"h100"', '"H100"').replace("100GB", "100 gb").replace("= 10\n", '= "10"\n')
    )
    assert machines(tmp_path, "\ufeff" + messy.replace("\n", "\r\n")) == machines(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("price = 10", "", "machine 2 of .* needs a price"),
        ("price = 10", "prise = 10", "Did you mean price"),
        ("price = 10", "price = nan", "machine 2 of .* is wrong"),
        ('"GPU nodes"', '""', "machine 2 of .* is wrong"),
        ("gpus = 1", "", "both gpus and gpu"),
        ('"h100"', '"h1000"', "unknown GPU"),
        ('"100GB"', '"100"', "a number and a unit"),
        ('"GPU nodes"', '"<b>ours"', "one name"),
        ("[[machine]]", "[machine]", "as TOML"),
        ("[[machine]]", "[[node]]", "each start with"),
    ],
)
def test_a_wrong_file_is_refused_by_its_cause(tmp_path, old, new, expected):
    with pytest.raises(InputError, match=expected):
        machines(tmp_path, MACHINES.replace(old, new))


def test_the_command_names_a_choice_and_draws_a_page(tmp_path, capsys):
    machines(tmp_path, MACHINES.replace("owned = 4", "owned = 1").replace("most = 2", "most = 1"))
    RECORD.write(record := tmp_path / "r.json")
    flags = record, "--samples", "5e9", "--strategies", "ps-sync"
    page = tmp_path / "buy.html"
    invoke("predict", *flags, "--machines", tmp_path / "machines.toml", "--html", page)
    text = " ".join(capsys.readouterr().out.split())
    for said in ("Predicted, not measured", "Choose ps-sync on 1 of", "with servers on 1 of"):
        assert said in text
    assert "hours to the target, predicted" in page.read_text()
    assert "<b>ours" not in page.read_text()
    invoke("predict", *flags, "--nodes", 1, "--ranks-per-node", 2, "--price", 2, "--json")
    best = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["cheapest"]
    assert best["cost_range"][0] < best["cost"] == pytest.approx(2 * best["hours"])
