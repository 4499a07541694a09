"""Vowpal Wabbit's logistic regression. One thread reads, and another learns.

Plain AdaGrad is as fast here as its default rule, which also normalises, and reaches a higher AUC.
"""

import time

import numpy as np
from job import Job, serve
from vowpalwabbit import Workspace

LR = 0.05


def train(job: Job, cached: bool) -> None:
    bits = job.table_rows.bit_length()  # its ids are row numbers, so none collide
    model = ["--quiet", "-b", str(bits), "--loss_function", "logistic", "-l", str(LR), "--adaptive"]
    text, cache = str(job.folder / "train.vw"), job.folder / "train.cache"
    if cached and not cache.exists():
        Workspace(arg_list=[*model, "-d", text, "--cache_file", str(cache)]).finish()
    # Without -d, it waits to be told to read.
    learner = Workspace(arg_list=[*model, *(["--cache_file", str(cache)] if cached else [text])])
    started = time.perf_counter()
    learner.run_parser()
    seconds = time.perf_counter() - started
    assert learner.get_weighted_examples() == job.samples
    lines = (job.folder / "test.vw").read_text().splitlines()
    job.finish(seconds, np.array([learner.predict(line) for line in lines]))


serve(train)
