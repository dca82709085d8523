"""Propose reply paths for a suspect whose outputs cannot be parsed at the current one."""

import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from sslwm.constants import Sample
from sslwm.errors import SslwmError
from sslwm.lineup.queries import Answer
from sslwm.suspects.predictions import ResponseParseError, convert_to_builtin
from sslwm.suspects.services.responses import WILDCARD

MAX_PROPOSALS = 3
# Each candidate is parsed in every output, so this bounds the time for a large output.
_MAX_CANDIDATES = 200
# A longer list holds items of one kind, which only a wildcard selects.
_MAX_INDEXED_LENGTH = 8
# The relative difference up to which two numbers for one input count as equal.
_REPEAT_TOLERANCE = 1e-3
# `.` and `|` are path syntax, and `*` is the wildcard.
_FIELD_NAME = re.compile(r"[^.|*]+")
# Fields that depend on the input or describe a failure, but not on the model.
_IGNORED_FIELD = re.compile(
    r"usage|meta(data)?|debug|errors?|detail|warnings?|(\w+_)?(tokens|chars|count|length|size)|num_\w+|shape",
    re.IGNORECASE,
)


class UnparsableOutputError(SslwmError):
    """The suspect returned an output with no answer at the reply path. Another path may hold one."""


class PathProposal(NamedTuple):
    """`distinct_count` is the number of distinct answers that the samples get at `reply_path`."""

    reply_path: str
    distinct_count: int


@runtime_checkable
class SupportsPathProposals(Protocol):
    def propose_reply_paths(self, samples: Sequence[Sample]) -> list[PathProposal]:
        """Send each sample, and the first one again. Return the paths that hold answers, best first."""


class _AnswerPriority(IntEnum):
    """Lower values give more evidence. A scalar next to a label is usually only its confidence."""

    COLLECTION = 0
    LABEL = 1
    SCALAR = 2


def find_reply_paths(
    samples: Sequence[Sample],
    get_output: Callable[[Sample], Any],
    parse_output: Callable[[Any, str], Answer],
    *,
    is_batch: bool = False,
) -> list[PathProposal]:
    """Return up to MAX_PROPOSALS paths at which every sample's output holds an answer, best first.

    Args:
        samples: Distinct inputs. The first is sent twice, which exposes request ids and timings.
        get_output: Queries the suspect, and returns its decoded output.
        parse_output: Returns the answer of an output at a reply path, or raises ResponseParseError.
        is_batch: Whether an output is a batch of one input, in which a list index would select the input.
    """
    outputs = [get_output(sample) for sample in (*samples, samples[0])]
    ranked_proposals: list[tuple[bool, _AnswerPriority, PathProposal]] = []
    for path in itertools.islice(_generate_paths(outputs, is_batch), _MAX_CANDIDATES):
        # A prefix with varying answers already uses the output below it.
        if any(
            not is_constant and path.startswith(f"{proposal.reply_path}.")
            for is_constant, _, proposal in ranked_proposals
        ):
            continue
        try:
            *answers, repeated_answer = (parse_output(output, path) for output in outputs)
        except ResponseParseError, RecursionError:
            continue
        is_echo = isinstance(answers[0], str) and answers[0] == samples[0]
        if not is_echo and _is_repeatable(answers[0], repeated_answer):
            distinct_count = len(set(map(repr, answers)))
            priority = min(map(_get_priority, answers))
            ranked_proposals.append((distinct_count == 1, priority, PathProposal(path, distinct_count)))
    ranked_proposals.sort(key=lambda entry: entry[:2])
    proposals = [proposal for *_, proposal in ranked_proposals]
    return ([proposal for proposal in proposals if proposal.distinct_count > 1] or proposals)[:MAX_PROPOSALS]


def _generate_paths(outputs: Sequence[Any], is_batch: bool) -> Iterator[str]:
    """Yield the paths into `outputs` in breadth-first order, except those that end in a wildcard."""
    queue = deque[tuple[tuple[str, ...], Sequence[Any]]]([((), outputs)])
    while queue:
        steps, nodes = queue.popleft()
        if steps and steps[-1] != WILDCARD:
            yield ".".join(steps)
        # All outputs contribute, since an empty list does not show the fields of its items.
        children_by_step = defaultdict[str, list[Any]](list)
        for node in nodes:
            for step, children in _list_children(convert_to_builtin(node), is_batch):
                children_by_step[step] += children
        queue.extend(((*steps, step), children) for step, children in children_by_step.items())


def _list_children(node: Any, is_batch: bool) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each step from `node`, with the nodes that it selects."""
    if isinstance(node, Mapping):
        for name, child in node.items():
            if isinstance(name, str) and _FIELD_NAME.fullmatch(name) and not _IGNORED_FIELD.fullmatch(name):
                yield name, [child]
    elif isinstance(node, list) and node:
        if all(isinstance(item, Mapping) and {"name", "shape", "data"} <= item.keys() for item in node):
            # A tensor of the Open Inference Protocol is selected by name, and parsed as a whole.
            yield from ((str(item["name"]), []) for item in node)
            return
        if isinstance(node[0], Mapping):
            yield WILDCARD, node
        if not is_batch and len(node) <= _MAX_INDEXED_LENGTH:
            yield from ((str(index), [item]) for index, item in enumerate(node))


def _get_priority(answer: Answer) -> _AnswerPriority:
    if isinstance(answer, str):
        return _AnswerPriority.LABEL
    is_scalar = isinstance(answer, np.ndarray) and len(answer) == 1
    return _AnswerPriority.SCALAR if is_scalar else _AnswerPriority.COLLECTION


def _is_repeatable(first: Answer, second: Answer) -> bool:
    """Return whether a label or a scalar is equal for one input sent twice. Collections always pass."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and len(first) == 1:
        return math.isclose(first[0], second[0], rel_tol=_REPEAT_TOLERANCE)
    return not isinstance(first, str) or (isinstance(second, str) and first == second)
