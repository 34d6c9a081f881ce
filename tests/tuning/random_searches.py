"""Holds `tune` to exhaustive search on random pipelines: `python -m tests.tuning.random_searches FIRST_SEED COUNT`."""

import random
import sys
from functools import cache, partial

import popxl
from tests.tuning.pipelines import exhaustive, pipeline, training_step

LISTS = {
    "rows": [256, 512, 1024, 2048, 4096],
    "schedule": ["grouped", "interleaved", "sequential"],
    "half": [False, True],
    "steps": [4, 16],
}


def case(seed):
    draw = random.Random(seed)
    if seed % 4 == 3:
        hidden = [1024 * draw.choice([4, 6, 10]) for _ in range(5)]
        lists = {"rows": [256, 1024, 2048], "recompute": [None, "stage"], "schedule": LISTS["schedule"][:2]}
        return cache(partial(training_step, hidden)), {"split": popxl.Split(5, 3, empty_ends=False), **lists}
    lists = dict(draw.sample(list(LISTS.items()), seed % 3))
    layers, ipus = [(8, 4), (6, 3), (6, 2)][len(lists)]
    sizes = draw.choice([[6], [1, 2, 12], [4, 6, 8, 16], [1, 1, 1, 16]])
    hidden = [1024 * draw.choice(sizes) for _ in range(layers)]
    ends = [1024 * draw.choice([0, 4, 16]) for _ in range(2)]
    build = partial(pipeline, hidden, ends=ends, trains=draw.random() < 0.6, offset=int(draw.random() < 0.2))
    return cache(build), {"split": popxl.Split(layers, ipus), **lists}


def samples(setting):
    return setting.get("rows", 1) * setting.get("steps", 1)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    worst = 1
    for seed in range(first, first + count):
        build, choices = case(seed)
        result = popxl.tune(build, choices, samples, fit_proportions=False)
        rates = exhaustive(build, choices, samples)
        worst = min(worst, share := result.fits * result.winner.rate / max(rates) if rates else 1)
        tried = f"{len(result.trials)} trials of {result.settings}, of which {len(rates)} fit"
        print(f"seed {seed}: {share:.1%} of the best speed in {tried}", flush=True)
    sys.exit(worst < 0.97)
