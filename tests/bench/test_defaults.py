import pytest

from psbench.runtime.settings import Settings, learning_rates, sized_for, with_known_names


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, (0.01, 0.01)),  # a higher sparse rate cost the synchronous strategies 0.01 of AUC
        ({"optimizer": "sgd"}, (0.4, 0.8)),
        ({"optimizer": "adam", "sparse_optimizer": "ftrl"}, (0.004, 0.02)),
        ({"lr": 0.3}, (0.3, 0.3)),
        ({"sparse_lr": 0.0}, (0.01, 0)),
    ],
)
def test_rates_for_an_update_of_four_batches(settings, rates):
    named = with_known_names(Settings(batch_size=100, **settings))
    assert learning_rates(named, global_batch=400) == pytest.approx(rates)


@pytest.mark.parametrize("rows", [3, 8000, 26_000, 50_000_000])
@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_any_file_gets_an_epoch_and_enough_steps(rows, ranks):
    sized = sized_for(Settings(data="file"), rows, ranks)
    steps = sized.samples // (sized.batch_size * ranks)
    assert sized.samples >= rows
    assert steps >= 48
    assert 12 * max(sized.geo_steps, sized.merge_steps, sized.pass_steps) <= steps
