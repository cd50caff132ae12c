"""The scheduler under random traffic, on a model whose cache holds the tokens themselves."""

import pickle
import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from megarun import Options
from megarun.scheduling.blocks import BlockPool
from megarun.scheduling.loop import StepLoop
from megarun.scheduling.messages import Limits, Reading, Request
from megarun.scheduling.plan import Candidates, DrawResult, PlanResult
from megarun.scheduling.scheduler import Policy, Scheduler

BLOCK_SIZE, VOCAB_SIZE, STOP = 4, 7, 6


def following(history, noise_key=0):
    return zlib.crc32(repr((history, noise_key)).encode()) % VOCAB_SIZE


class HashingExecutor:
    """The next token is a hash of what the cache holds, so any misplaced block changes it."""

    def __init__(self, depth, resolves_tokens):
        self.depth, self.resolves_tokens = depth, resolves_tokens
        self.cache, self.tables, self.last_tokens = {}, {}, []

    def launch(self, plan):
        for source, target in plan.copies:
            self.cache[target] = list(self.cache[source])
        for table, start, blocks in plan.table_writes:
            self.tables.setdefault(table, [])[start:] = blocks
        rows = []
        for start, token_ids, table, blocks in plan.chunks:
            for at, token in enumerate(token_ids, start):
                index = blocks[at // BLOCK_SIZE - start // BLOCK_SIZE]
                block = self.cache.setdefault(index, [None] * BLOCK_SIZE)
                block[at % BLOCK_SIZE] = token if token >= 0 else self.last_tokens[-1 - token]
                rows.append((self.tables[table], at))
        histories = [
            [t for b in blocks for t in self.cache.get(b, [])][: at + 1] for blocks, at in rows
        ]
        draws = [self.draw(histories[draw.row], draw) for draw in plan.draws]
        self.last_tokens = [drawn.token_id for drawn in draws] or self.last_tokens
        readings = [Reading(following(histories[r.row]), {}, [], None) for r in plan.rows_to_read]
        return lambda: PlanResult(draws, readings)

    def draw(self, history, draw):
        best = following(history, draw.noise_key)
        ranks = np.arange(min(draw.num_candidates, VOCAB_SIZE))
        scores = -ranks - 0.01 * best
        return DrawResult(
            best, None, Candidates((best + ranks) % VOCAB_SIZE, scores, scores, scores)
        )


def make_loop(num_blocks, policy, depth=1, max_idle=None):
    scheduler = Scheduler(BlockPool(num_blocks, BLOCK_SIZE, max_idle), policy)
    executor = HashingExecutor(depth, policy.run_ahead)
    return StepLoop(scheduler, executor, Limits(VOCAB_SIZE, 24, policy.max_batch_size))


def record(answers, updates):
    for update in updates:
        answer = answers.setdefault(update.request_id, {}).setdefault(update.choice, ([], []))
        answer[0].extend(update.token_ids)
        answer[1].extend(reading.logprob for reading in update.prompt_readings)


def drain(loop, answers):
    for _ in range(3000):
        record(answers, loop.step())
        loop.scheduler.audit()
        if loop.is_idle:
            return
    raise AssertionError("the loop is stuck")


def answer_alone(request):
    loop, answers = make_loop(100, Policy(100, 100, prefix_cache=False)), {}
    loop.submit(request)
    drain(loop, answers)
    return answers[request.id]


arrivals = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=14),  # few tokens, so prefixes are shared
    st.sampled_from([{"temperature": 0}, {}, {"n": 3}, {"num_beams": 3}, {"presence_penalty": 1}]),
    st.integers(0, 10),  # max_tokens
    st.booleans(),  # read the prompt
    st.integers(0, 3),  # steps before the next arrival
    st.none() | st.integers(0, 7),  # a request to cancel
)


@settings(max_examples=300)
@given(
    traffic=st.lists(arrivals, min_size=1, max_size=8),
    num_blocks=st.integers(6, 20),
    max_batch_size=st.integers(1, 6),
    max_step_tokens=st.integers(1, 20),
    prefix_cache=st.booleans(),
    pipeline=st.sampled_from([(1, False, 1), (2, True, 1), (3, False, 1), (3, False, 3)]),
    max_idle=st.none() | st.integers(0, 3),
)
def test_no_block_is_lost_and_no_answer_changes(
    traffic, num_blocks, max_batch_size, max_step_tokens, prefix_cache, pipeline, max_idle
):
    depth, run_ahead, num_stages = pipeline
    policy = Policy(max_batch_size, max_step_tokens, prefix_cache, run_ahead, num_stages)
    loop, answers, requests = make_loop(num_blocks, policy, depth, max_idle), {}, {}
    for index, (prompt, options, max_tokens, is_read, num_steps, victim) in enumerate(traffic):
        rows = range(len(prompt) - 1) if is_read else ()
        requests[index] = Request(
            index,
            prompt,
            Options(**options),
            max_tokens,
            index,
            frozenset([STOP]),
            prompt_rows=rows,
        )
        loop.submit(requests[index])
        for _ in range(num_steps):
            record(answers, loop.step())
            loop.scheduler.audit()
        if victim in requests:
            loop.cancel(requests.pop(victim).id)
    drain(loop, answers)

    assert loop.scheduler.pool.num_free == num_blocks
    for request in requests.values():
        assert answers[request.id] == answer_alone(request)


def test_a_greedy_answer_follows_its_whole_history():
    history = [0, 1, 1, 0, 1]
    request = Request(0, list(history), Options(temperature=0), max_tokens=12, seed=0)
    for _ in range(12):
        history.append(following(history))
    assert answer_alone(request)[0][0] == history[5:]


def test_a_plan_does_not_grow_with_the_context():
    def bytes_of_a_later_plan(length):
        loop = make_loop(400, Policy(4, 2000))
        loop.submit(Request(0, [0] * length, Options(repetition_penalty=1.2), 10, 0))
        loop.step()
        return len(pickle.dumps(loop.scheduler.schedule(device_is_idle=True).plan))

    assert bytes_of_a_later_plan(1201) <= bytes_of_a_later_plan(5) + 8  # for larger numbers
