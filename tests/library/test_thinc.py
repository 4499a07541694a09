"""A spaCy text classifier under the strategies, against spaCy alone."""

import numpy as np
import pytest
import spacy
from spacy.training import Example
from thinc.api import SGD, Adam, Linear, fix_random_seed

from library.workers import on_workers, servers
from psbench.thinc import DistributedOptimizer

pytestmark = pytest.mark.mpi
STEPS = 4
OPTIMIZERS = {
    "sgd": lambda: SGD([0.5, 0.2, 0.1], grad_clip=0.05),
    "adam": lambda: Adam([0.01, 0.005], L2=0.1, eps=1e-4),
}
MODEL = {
    "@architectures": "spacy.TextCatReduce.v1",
    "exclusive_classes": True,
    **dict.fromkeys(["use_reduce_first", "use_reduce_last", "use_reduce_max"], False),
    "use_reduce_mean": True,
    "tok2vec": {
        "@architectures": "spacy.MultiHashEmbed.v2",
        "width": 8,
        "attrs": ["NORM"],
        "rows": [50],
        "include_static_vectors": False,
    },
}


def classifier(seed=0):
    fix_random_seed(0)
    nlp = spacy.blank("xx")
    nlp.add_pipe("textcat", config={"model": MODEL})
    nlp.initialize(lambda: examples(nlp, 0))
    for node, key in parameters(nlp):
        node.get_param(key)[...] += seed
    return nlp


def examples(nlp, step):
    words = np.random.default_rng(step).choice(list("abcdefg"), (12, 3))
    return [
        Example.from_dict(
            nlp.make_doc(" ".join(row)), {"cats": {"a": "a" in row, "b": "a" not in row}}
        )
        for row in words
    ]


def parameters(nlp):
    return [(n, key) for n in nlp.get_pipe("textcat").model.walk() for key in n.param_names]


def train(nlp, optimizer, index=0, workers=1):
    for step in range(STEPS):
        nlp.update(examples(nlp, step)[index::workers], sgd=optimizer)
        optimizer.step_schedules()
    keys = [(node.id, key) for node, key in parameters(nlp)]
    averages, counts = optimizer.averages, optimizer.nr_update
    weights = [node.get_param(key).copy() for node, key in parameters(nlp)]
    return [
        *weights,
        *(averages[key] for key in keys),
        [counts[key] for key in keys],
        optimizer.learn_rate,
    ]


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_text_classifier_equals_spacy(cluster, name, strategy):
    def program():
        nlp, keywords = classifier(cluster.rank), {"strategy": strategy, **servers(cluster)}
        with DistributedOptimizer(OPTIMIZERS[name](), nlp, reduce="sum", **keywords) as optimizer:
            return train(nlp, optimizer, optimizer.index, optimizer.workers)

    if outcome := on_workers(program):
        for ours, expected in zip(outcome, train(classifier(), OPTIMIZERS[name]()), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("strategy", ["allreduce", "ps-sync"])
def test_a_call_applies_the_mean_with_lr_scale_and_zeroes_the_gradient(cluster, strategy):
    def program():
        model = Linear(1, 2).initialize()
        with DistributedOptimizer(SGD(9.0, grad_clip=0), model, strategy=strategy) as optimizer:
            optimizer.learn_rate, gradient = 0.5, np.full(1, optimizer.index + 1, "f")
            bias, _ = optimizer((model.id, "b"), np.zeros(1, "f"), gradient, lr_scale=0.5)
        assert (bias[0], gradient[0]) == (pytest.approx(-0.25 * (optimizer.workers + 1) / 2), 0)

    on_workers(program)
