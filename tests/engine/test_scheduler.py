"""The scheduler under random traffic, on a model whose cache holds the tokens themselves."""

import pickle
import random
import threading
from collections import defaultdict
from dataclasses import replace

import pytest

from megarun import Options
from megarun.engine.scheduler.messages import LogprobsSpec
from megarun.engine.scheduler.plan import CacheGroup
from megarun.engine.scheduler.scheduler import Policy, Scheduler
from megarun.engine.scheduler.speculation import DraftModel, Ngrams, Proposal, Proposer, Speculator
from support.hashing import (
    BLOCK_SIZE,
    SPAN,
    STOP,
    VOCAB_SIZE,
    Alternating,
    Answers,
    HashingExecutor,
    cache_groups,
    following,
    make_loop,
    request_of,
)

GREEDY = Options(temperature=0)
OPTIONS = [{"temperature": 0}, {}, {"n": 3}, {"num_beams": 3}, {"presence_penalty": 1}]


class Told(Proposer):
    """Knows the answers, and gives each token rightly with some chance."""

    def __init__(self, answers, chance, rng):
        super().__init__()
        self.answers, self.chance, self.rng = answers, chance, rng

    def propose(self, wanted):
        return {s: Proposal(tuple(map(self.blur, self.rest(s)[:n])), 16) for s, n in wanted.items()}

    def rest(self, sequence):
        answer = self.answers[sequence.request.id][sequence.choice][0]
        return answer[len(sequence.token_ids) - len(sequence.request.prompt) :]

    def blur(self, token):
        is_right = self.rng.random() < self.chance
        return token if is_right else (token + self.rng.randrange(1, VOCAB_SIZE)) % VOCAB_SIZE


class LongExecutor(HashingExecutor):
    """Also checks a group of longer blocks, and that LongRoPE's keys are all of the right kind."""

    def __init__(self, plain, long_rope_from):
        super().__init__(plain.groups, plain.depth, plain.resolves_tokens, plain.num_proposed)
        self.long_rope_from = long_rope_from
        self.caches = [defaultdict(lambda g=g: [None] * g.block_size) for g in self.groups]

    def store(self, chunk):
        kind = VOCAB_SIZE * (chunk.adapter + 2 * chunk.is_long)
        for group, cache, blocks in zip(self.groups, self.caches, chunk.blocks, strict=True):
            size = group.block_size
            for at, token in enumerate(chunk.token_ids * (not group.is_recurrent), chunk.position):
                block = blocks[at // size - chunk.position // size]
                assert 0 <= block < group.num_blocks
                token = token if token >= 0 else self.last_tokens[-1 - token]
                cache[block][at % size] = token + kind

    def read(self, chunk, is_steady):
        histories = super().read(chunk, is_steady)
        for index, group in enumerate(self.groups):
            if not (group.window or group.is_recurrent):
                table, cache = self.tables[index, chunk.table], self.caches[index]
                places = (divmod(at, group.block_size) for at in range(len(histories[-1])))
                assert [cache[table[block]][offset] for block, offset in places] == histories[-1]
        return histories

    def sample(self, history, sample, wants_mtp):
        is_long = 0 < self.long_rope_from < len(history)
        assert {value >= 2 * VOCAB_SIZE for value in history} == {is_long}
        return super().sample(history, sample, wants_mtp)


def checked_loop(groups, policy, *others):
    loop = make_loop(groups, policy, *others)
    loop.executor = LongExecutor(loop.executor, policy.long_rope_from)
    return loop


def answer_alone(request, long_rope_from=0):
    policy = Policy(100, 100, prefix_cache=False, long_rope_from=long_rope_from)
    loop = checked_loop(cache_groups(100), policy)
    loop.submit(request)
    return Answers().drain(loop)[request.id]


def random_request(index, rng):
    # Few tokens, so that prefixes are shared.
    prompt = rng.choices([0, 1], [5, 1], k=rng.randint(1, 18))
    options = Options(
        **rng.choice(OPTIONS), priority=rng.choice([0, 0, 0, 1]), expert_routes=rng.random() < 0.2
    )
    is_constrained = options.num_beams == 1 and rng.random() < 0.15
    return request_of(
        index,
        prompt,
        options,
        max_tokens=rng.randint(0, 14),
        seed=index,
        stop_ids=frozenset(rng.choice([[], [STOP]])),
        prompt_rows=range(len(prompt) - 1) if rng.random() < 0.2 else (),
        constraint=Alternating(rng.randint(1, 12)) if is_constrained else None,
        adapter=rng.choice([0, 0, 0, 1]),
        caller=rng.choice([None, 0]),
        streams=rng.random() < 0.5,
        report=LogprobsSpec() if index % 2 else None,
    )


def random_groups(rng, max_step_tokens, has_longer_blocks=False):
    num_blocks, window = rng.randint(8, 24), rng.choice([0, 0, 1, 6, 9])
    least = min(num_blocks, window // BLOCK_SIZE + max_step_tokens // BLOCK_SIZE + 3)
    num_states, max_idle = rng.choice([0, 0, 2, 3, 12]), rng.choice([None, 0, 3])
    groups = cache_groups(num_blocks, window, rng.randint(least, num_blocks), num_states, max_idle)
    if has_longer_blocks:
        length = rng.choice([2, 4])  # the fewest blocks hold one sequence of 32 tokens
        groups.insert(1, CacheGroup(rng.randint(8 // length, 12), length * BLOCK_SIZE))
    return groups


def make_proposer(kind, expected, policy, rng):
    if kind == "model":
        groups = random_groups(rng, policy.max_step_tokens)
        scheduler = Scheduler(
            groups, replace(policy, run_ahead=False, num_stages=1, min_steady_batch=None)
        )
        executor = LongExecutor(HashingExecutor(groups), policy.long_rope_from)
        return DraftModel(scheduler, executor, rng.randint(20, 32), 0.1)
    if kind in ("right", "wrong", "random"):
        return Told(expected, {"right": 1, "wrong": 0, "random": 0.6}[kind], rng)
    return Ngrams() if kind == "ngram" else Proposer(num_ahead=2)


def run_traffic(kind, seed, long_rope_from=0, has_longer_blocks=False):
    rng = random.Random(f"{kind} {seed}")
    requests = {index: random_request(index, rng) for index in range(rng.randint(1, 8))}
    expected = {index: answer_alone(each, long_rope_from) for index, each in requests.items()}
    depth, run_ahead, stages = rng.choice(
        [(1, False, 1), (2, True, 1), (3, False, 1), (3, False, 3)]
    )
    policy = Policy(rng.randint(1, 6), rng.randint(1, 20), rng.random() < 0.7, run_ahead, stages)
    policy = replace(policy, long_rope_from=long_rope_from)
    if stages == 1 and not long_rope_from:
        policy = replace(policy, min_steady_batch=rng.choice([None, 1, 1, 2]))
    speculator = None
    if kind != "off":
        speculator = Speculator(
            make_proposer(kind, expected, policy, rng), 0.02, rng.random() < 0.5
        )
    groups = random_groups(rng, policy.max_step_tokens, has_longer_blocks)
    loop = checked_loop(groups, policy, depth, speculator)
    answers, cancelled = Answers(), set()
    for request in requests.values():
        loop.submit(request)
        for _ in range(rng.randint(0, 4)):
            answers.step(loop)
        loop.pause(rng.randrange(10), rng.random() < 0.6)
        if (victim := rng.randrange(30)) <= request.id:
            loop.cancel(victim)
            cancelled.add(victim)
    answers.drain(loop)
    for index in requests:
        loop.pause(index, False)
    answers.drain(loop)

    schedulers = [loop.scheduler, *([speculator.proposer.scheduler] if kind == "model" else [])]
    assert all(pool.num_free == pool.num_blocks for s in schedulers for pool in s.cache.pools)
    for index in requests.keys() - cancelled:
        assert answers[index] == expected[index], seed
    return loop.stats


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["off", "right", "wrong", "random", "ngram", "model", "mtp"])
def test_no_block_is_lost_and_no_answer_changes(kind):
    runs = [run_traffic(kind, seed) for seed in range(50)]
    drafted, accepted, preempted, cached = (
        sum(getattr(stats, f"num_{name}") for stats in runs)
        for name in ("drafted_tokens", "accepted_tokens", "preemptions", "cache_hit_tokens")
    )
    assert preempted > 0
    assert cached > 0
    assert (drafted > 0) == (kind != "off")
    if kind in ("model", "mtp"):
        assert accepted > drafted / 2  # they go wrong only on adapters and constraints
    if kind == "right":
        assert accepted == drafted


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["off", "random", "model", "mtp"])
def test_longrope_and_longer_blocks_change_no_answer(kind):
    """Each run compares its answers with those of the same requests alone."""
    runs = [run_traffic(kind, seed, seed % 3 and seed % 20, seed % 2 == 0) for seed in range(60)]
    assert sum(stats.num_preemptions for stats in runs) > 0


@pytest.mark.parametrize(("kind", "seed"), [("right", 153), ("model", 248), ("mtp", 81)])
def test_beams_in_a_full_cache_do_not_trade_it_for_ever_with_a_lower_priority(kind, seed):
    assert run_traffic(kind, seed).num_preemptions > 0


@pytest.mark.parametrize("seed", range(150))
def test_a_steady_batch_changes_no_answer(seed):
    rng = random.Random(seed)
    depth, run_ahead = rng.choice([(1, False), (2, True), (2, False)])
    policy = Policy(rng.randint(2, 8), rng.randint(8, 20), run_ahead=run_ahead, min_steady_batch=1)
    groups = random_groups(rng, policy.max_step_tokens, has_longer_blocks=seed % 3 == 0)
    loop, answers = checked_loop(groups, policy, depth), Answers()
    requests = []
    for index in range(12):
        prompt = rng.choices([0, 1], k=rng.randint(1, 9))
        options = rng.choice([GREEDY, Options(), Options(n=2)])
        stop_ids = frozenset([STOP] * (index % 3 == 0))
        fields = {"stop_ids": stop_ids, "adapter": index % 2, "streams": rng.random() < 0.3}
        requests.append(request_of(index, prompt, options, rng.randint(8, 22), index, **fields))
        loop.submit(requests[-1])
        for _ in range(rng.randint(0, 5)):
            answers.step(loop)
        loop.pause(rng.randrange(12), rng.random() < 0.4)
    for request in requests:
        loop.pause(request.id, False)

    assert answers.drain(loop) == {request.id: answer_alone(request) for request in requests}
    assert loop.executor.num_decodes > 0
    assert all(pool.num_free == pool.num_blocks for pool in loop.scheduler.cache.pools)


def test_a_greedy_answer_and_its_routes_follow_the_whole_history():
    history = [0, 1, 1, 0, 1]
    request = request_of(
        0, list(history), GREEDY.replace(expert_routes=True), max_tokens=12, seed=0
    )
    for _ in range(12):
        history.append(following(history))
    tokens, _, routes, _ = answer_alone(request)[0]
    assert tokens == history[5:]
    assert routes == [following(history[:end], 1) for end in range(1, len(history))]


def test_a_plan_does_not_grow_with_the_context():
    def bytes_of_a_later_plan(length):
        loop = make_loop(cache_groups(400, window=6, num_states=4), Policy(4, 2000))
        loop.submit(request_of(0, [0] * length, Options(repetition_penalty=1.2), 10, 0))
        for _ in range(4):
            loop.step()
        return len(pickle.dumps(loop.scheduler.schedule(device_is_idle=True).plan))

    assert bytes_of_a_later_plan(1201) <= bytes_of_a_later_plan(17) + 12  # for larger numbers


def test_windows_and_states_hold_as_little_at_any_length():
    loop = make_loop(cache_groups(100, window=6, num_states=50), Policy(4, 64))
    loop.submit(request_of(0, [0], GREEDY, 300, 0))
    held = set()
    while not loop.is_idle:
        loop.step()
        held.add(tuple(pool.num_blocks - pool.num_free for pool in loop.scheduler.cache.pools[1:]))
    assert max(held) == (2, 1)


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("num_kept", [0, 21])  # of the answer, which a template may rewrite
@pytest.mark.parametrize("length", range(40, 48))
def test_a_second_turn_recomputes_at_most_one_span(length, num_kept, run_ahead):
    groups = cache_groups(100, window=6, num_states=20)
    loop = make_loop(groups, Policy(4, 64, run_ahead=run_ahead), depth=1 + run_ahead)
    loop.submit(request_of(0, [1] * length, GREEDY, 21, 0))
    chat = [1] * length + Answers().drain(loop)[0][0][0][:num_kept]
    before = loop.executor.num_computed
    loop.submit(request_of(1, [*chat, 5, 5, 5], GREEDY, 1, 0))
    Answers().drain(loop)
    assert loop.executor.num_computed - before <= SPAN + 3


def steps_until_a_token(loop, request):
    answers = Answers()
    loop.submit(request)
    for count in range(1, 1000):
        answers.step(loop)
        if request.id in answers:
            return count
    raise AssertionError("it never started")


GREEDY_CALLERS = {
    "many choices": [request_of(0, [0] * 3, Options(n=64), 200, 0)],
    "many beams": [request_of(0, [0] * 3, Options(num_beams=7), 200, 0)],
    "many prompts": [request_of(i, [i % 7] * 30, GREEDY, 200, 0, caller=0) for i in range(64)],
    "a long prompt": [request_of(0, [0] * 256, GREEDY, 0, 0)],
    "the whole cache": [request_of(0, [0] * 253, GREEDY, 3, 0)],
}


@pytest.mark.parametrize("num_states", [0, 4])
@pytest.mark.parametrize("name", GREEDY_CALLERS)
def test_a_small_request_starts_within_a_few_steps(name, num_states):
    loop = make_loop(cache_groups(64, num_states=num_states), Policy(4, 8))
    for request in GREEDY_CALLERS[name]:
        loop.submit(request)
    for _ in range(20):
        loop.step()
    assert steps_until_a_token(loop, request_of(99, [1, 2], GREEDY, 1, 0)) <= 4
    assert not loop.is_idle


@pytest.mark.slow
def test_small_requests_do_not_starve_one_that_needs_the_whole_cache():
    loop, answers = make_loop(cache_groups(16), Policy(8, 8)), Answers()
    for index in range(1, 2200):
        if loop.stats.num_waiting < 3:
            loop.submit(request_of(index, [1, 2], GREEDY, 5, 0))
        if index == 2:
            loop.submit(request_of(0, [0] * 61, GREEDY, 3, 0))
        answers.step(loop)
    assert answers[0][0][3] == ["length"]


def test_a_lower_priority_number_goes_first():
    loop = make_loop(cache_groups(12), Policy(2, 16))
    for index in range(6):
        loop.submit(request_of(index, [index] * 20, GREEDY, 4, 0))
    loop.step()
    urgent = request_of(9, [0, 1] * 20, GREEDY.replace(priority=-1), 4, 0)
    assert steps_until_a_token(loop, urgent) == 3  # for 40 tokens


def test_a_paused_request_makes_nothing_and_gives_up_its_cache():
    loop, answers = make_loop(cache_groups(8), Policy(4, 32)), Answers()
    slow, other = (request_of(index, [index] * 20, GREEDY, 10, 0) for index in range(2))
    loop.submit(slow)
    answers.step(loop)
    loop.pause(slow.id)
    assert loop.is_idle
    loop.submit(other)
    assert [len(own[0][0]) for own in answers.drain(loop).values()] == [1, 10]
    loop.pause(slow.id, False)
    assert answers.drain(loop)[slow.id] == answer_alone(slow)


@pytest.mark.parametrize("fails_at", [0, 3])
def test_a_constraint_ends_its_answer_and_fails_alone(fails_at):
    loop = make_loop(cache_groups(30), Policy(8, 32))
    loop.submit(request_of(0, [0], Options(n=2), 9, 0, constraint=Alternating(5)))
    loop.submit(request_of(1, [0], Options(), 9, 0, constraint=Alternating(5, fails_at)))
    answers = Answers().drain(loop)
    assert [([t % 2 for t in tokens], end) for tokens, *_, end in answers[0].values()] == [
        ([0, 1, 0, 1, 0], ["stop"])
    ] * 2
    assert answers[1][0][3] == ["too complex"]


def test_a_constraint_that_is_compiling_stalls_nobody():
    may_finish = threading.Event()

    class Slow:
        def start(self):
            may_finish.wait(30)
            return Alternating(2)

    loop = make_loop(cache_groups(30), Policy(8, 32))
    loop.submit(request_of(0, [0], GREEDY, 9, 0, constraint=Slow()))
    assert steps_until_a_token(loop, request_of(1, [0], GREEDY, 1, 0)) == 1
    may_finish.set()
    assert len(Answers().drain(loop)[0][0][0]) == 2


@pytest.mark.parametrize(
    ("chance", "num_requests", "least", "most"),
    [(1, 1, 0.8, 1), (0, 1, 0, 0.25), (1, 64, 0, 0)],
)
def test_drafts_follow_their_record_and_the_room(chance, num_requests, least, most):
    requests = [request_of(i, [0], GREEDY, 200 // num_requests + 2, 0) for i in range(num_requests)]
    expected = {request.id: answer_alone(request) for request in requests}
    speculator = Speculator(Told(expected, chance, random.Random(0)), token_cost=0.2)
    loop = make_loop(cache_groups(400), Policy(64, 512), speculator=speculator)
    for request in requests:
        loop.submit(request)
    assert Answers().drain(loop) == expected
    assert least <= loop.stats.num_drafted_tokens / loop.stats.num_new_tokens <= most
