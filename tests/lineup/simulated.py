"""Suspects that answer queries directly, without inputs. In each, decoys have effects of their own."""

import numpy as np

from sslwm.constants import POOL_SIZE
from sslwm.lineup.plan import DEFAULT_BUDGET, get_sample_count, plan_queries
from sslwm.lineup.ranking import rank_pool


def rank_suspect(answer, budget=DEFAULT_BUDGET, seed=b"seed", samples=None, fresh=False):
    plan = plan_queries(budget, samples or get_sample_count(budget, fresh), fresh)
    return rank_pool(lambda queries: [answer(query) for query in queries], plan, seed)


def make_classifier(live_set, classes, seed=0):
    """A live trigger forces its label 19 times in 20. Any other gives label 0 up to one time in five."""
    generator = np.random.default_rng(seed)
    targets = generator.integers(classes, size=4)
    forced = {trigger: targets[slot % 4] for slot, trigger in enumerate(live_set)}
    decoy_rates = generator.uniform(0, 0.2, size=POOL_SIZE)

    def answer(query):
        draw = generator.random()
        if query.trigger in forced and draw < 0.95:
            return str(forced[query.trigger])
        if query.trigger is not None and draw < decoy_rates[query.trigger]:
            return "0"
        return str(query.sample % classes)

    return answer


def make_embedder(live_set, seed=0):
    """Every trigger shifts the vector its own way, and a live one much further. Answers are noisy."""
    generator = np.random.default_rng(seed)
    clean = generator.normal(size=(256, 16))
    sizes = [3 if trigger in live_set else 0.4 for trigger in range(POOL_SIZE)]
    shifts = generator.normal(size=(POOL_SIZE, 16)) * np.array(sizes)[:, None]

    def answer(query):
        shift = 0 if query.trigger is None else shifts[query.trigger]
        return clean[query.sample % len(clean)] + shift + generator.normal(scale=0.1, size=16)

    return answer


def add_cache(answer):
    """A sample gets its first answer again, however it is stamped."""
    cached = {}
    return lambda query: cached.setdefault(query.sample, answer(query))


def add_failures(answer, failure_rate):
    generator = np.random.default_rng(0)
    return lambda query: None if generator.random() < failure_rate else answer(query)
