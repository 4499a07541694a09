"""A spaCy text classifier.

mpirun -n 4 python examples/spacy_textcat.py ps-sync
"""

import random
import sys

import spacy
from spacy.training import Example
from thinc.api import Adam

import psbench.thinc

WORDS = {True: ["fine", "great", "superb"], False: ["dull", "poor", "awful"]}
BAG_OF_WORDS = {
    "@architectures": "spacy.TextCatBOW.v3",
    "exclusive_classes": True,
    "ngram_size": 1,
    "no_output_layer": False,
    "length": 4096,
}


def review(liked: bool) -> Example:
    text = f"the {random.choice(['film', 'book', 'meal'])} was {random.choice(WORDS[liked])}"
    return Example.from_dict(nlp.make_doc(text), {"cats": {"liked": liked, "disliked": not liked}})


def score(examples: list[Example]) -> tuple[dict, int]:
    right = [(nlp(e.text).cats["liked"] > 0.5) == e.reference.cats["liked"] for e in examples]
    return {"accuracy": sum(right) / len(right)}, len(right)


random.seed(0)
nlp = spacy.blank("en")
nlp.add_pipe("textcat", config={"model": BAG_OF_WORDS})
batches = [[review(random.random() < 0.5) for _ in range(8)] for _ in range(70)]
nlp.initialize(lambda: batches[0])

# The classifier's gradient is a sum over examples, so the workers' gradients are summed too.
optimizer = psbench.thinc.DistributedOptimizer(Adam(0.01), nlp, strategy=sys.argv[1], reduce="sum")
for examples in optimizer.share(batches[:60]):
    nlp.update(examples, sgd=optimizer)
    optimizer.step_schedules()

metrics = optimizer.validate(optimizer.share(batches[60:]), score)
if optimizer.index == 0:
    print(f"accuracy {metrics['accuracy']:.3f} on {optimizer.workers} worker(s)")
