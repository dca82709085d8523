"""A suspect that is a Python function from a list of inputs to a list of predictions."""

import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from sslwm.constants import Sample
from sslwm.errors import SslwmError, describe_error
from sslwm.files import hash_bytes, hash_file
from sslwm.lineup.queries import Answer
from sslwm.suspects.batch_order import is_out_of_order
from sslwm.suspects.import_scope import ImportScope
from sslwm.suspects.options import SuspectOptions
from sslwm.suspects.path_proposals import PathProposal, UnparsableOutputError, find_reply_paths
from sslwm.suspects.predictions import (
    Prediction,
    PredictionParser,
    ResponseParseError,
    convert_to_builtin,
)
from sslwm.suspects.protocol import Reply
from sslwm.suspects.services.responses import select_node

type Predict = Callable[[list[Any]], Any]

_DEFAULT_BATCH_SIZE = 32
_REMEDY = "Make it take a list of inputs and return one label, vector or list for each."


class FunctionSuspect:
    """Calls `predict` on batches. `identity` describes it in a case, and is the same in every process."""

    def __init__(self, predict: Predict, identity: dict[str, JsonValue], options: SuspectOptions) -> None:
        self._predict = predict
        self._identity = identity
        self._options = options

    def settings(self) -> dict[str, JsonValue]:
        reply_path = {"reply_path": self._options.reply_path} if self._options.reply_path else {}
        return {**self._identity, "answer": self._options.answer, **reply_path}

    def ask(self, inputs: Sequence[Sample], record: Callable[[Reply], None]) -> None:
        batch_size = self._options.batch_size or _DEFAULT_BATCH_SIZE
        start = 0
        while positions := list(range(start, min(start + batch_size, len(inputs)))):
            samples = [inputs[position] for position in positions]
            predictions = self._predict_batch(samples)
            if is_out_of_order(predictions, samples):
                # An index may number the inputs or the classes. With one input a call, either is safe.
                batch_size = 1
                continue
            record(self._build_reply(positions, predictions))
            start += len(positions)

    def propose_reply_paths(self, samples: Sequence[Sample]) -> list[PathProposal]:
        return find_reply_paths(
            samples,
            lambda sample: self._predict_batch([sample])[0],
            lambda output, reply_path: self._parse_at_path(output, reply_path).answer,
        )

    def _predict_batch(self, samples: list[Sample]) -> list[Any]:
        input_count = len(samples)
        # The function may modify an image that later queries reuse.
        batch = [sample if isinstance(sample, str | tuple) else sample.copy() for sample in samples]
        try:
            output = convert_to_builtin(self._predict(batch))
            predictions = list(output) if _is_prediction_sequence(output) else None
        except SslwmError:
            raise
        except (Exception, SystemExit) as error:
            raise SslwmError(f"The suspect raised {describe_error(error)}. {_REMEDY}") from error
        if predictions is None or len(predictions) != input_count:
            actual = f"a {type(output).__name__}" if predictions is None else f"{len(predictions)} answers"
            raise SslwmError(f"The suspect returned {actual} for {input_count} inputs. {_REMEDY}")
        return predictions

    def _build_reply(self, positions: list[int], outputs: list[Any]) -> Reply:
        """None is a failed query, and so is an error message in place of a label."""
        answers: list[Answer] = []
        error = None
        for output in outputs:
            prediction = None if output is None else self._parse_output(output)
            if prediction and prediction.is_error_message:
                error = f"it reports the error {reprlib.repr(prediction.answer)}"
                prediction = None
            answers.append(prediction.answer if prediction else None)
        return Reply(positions, answers, error=error)

    def _parse_output(self, output: Any) -> Prediction:
        # As for a service's batch, the path may start with a wildcard over the outputs.
        reply_path = (self._options.reply_path or "").removeprefix("*.")
        try:
            return self._parse_at_path(output, reply_path)
        except (ResponseParseError, RecursionError) as error:
            raise UnparsableOutputError(f"Cannot read the suspect's answer: {error}. {_REMEDY}") from None

    def _parse_at_path(self, output: Any, reply_path: str) -> Prediction:
        selected, _ = select_node(output, reply_path, check_errors=True)
        return PredictionParser(self._options.answer).parse(selected)


def open_callable(predict: Predict, options: SuspectOptions) -> FunctionSuspect:
    """Wrap a function or a callable object, identified as "module:qualified_name" of it or of its class."""
    function: Any = predict
    while isinstance(function, functools.partial):
        function = function.func
    definition = function if hasattr(function, "__qualname__") else type(function)
    name = f"{getattr(definition, '__module__', None)}:{definition.__qualname__}"
    return FunctionSuspect(predict, {"kind": "function", "name": name}, options)


def open_named_function(target: str, options: SuspectOptions) -> FunctionSuspect:
    """Import `module:function` as `python -m` would, or `path/file.py:function` as `python` would.

    The code is read from disk each time, whatever this process has imported before.
    """
    module_name, _, attribute_path = target.rpartition(":")
    is_file_path = module_name.endswith(".py")
    path = Path(module_name if is_file_path else f"{module_name}.py").expanduser().absolute()
    scope = ImportScope(path.parent)
    identity: dict[str, JsonValue] = {"kind": "function", "name": target}
    try:
        if is_file_path or ("." not in module_name and path.is_file()):
            source = path.read_bytes()
            identity["sha256"] = hash_bytes(source)
            module = scope.execute_file(path, source)
        else:
            module = scope.import_module(module_name)
            if (module_path := Path(getattr(module, "__file__", None) or "")).is_file():
                identity["sha256"] = hash_file(module_path).hex()
        with scope.activate():
            function: object = functools.reduce(getattr, attribute_path.split("."), module)
    except (Exception, SystemExit) as error:
        raise SslwmError(
            f"Cannot import {target} ({describe_error(error)}). Check the name, or give FILE.py:function."
        ) from error
    if not callable(function):
        raise SslwmError(f"{target} is a {type(function).__name__}, which cannot be called. Name a function.")

    def predict_in_scope(batch: list[Any]) -> Any:
        # The function, or a generator that it returns, may import modules as it runs.
        with scope.activate():
            output = function(batch)
            return list(output) if isinstance(output, Iterator) else output

    return FunctionSuspect(predict_in_scope, identity, options)


def _is_prediction_sequence(output: object) -> bool:
    """A set has no order, and iterating over a mapping or a data frame gives its keys or columns."""
    is_ordered = isinstance(output, Iterable) and not isinstance(output, str | bytes | Mapping | Set)
    return is_ordered and not hasattr(output, "columns")
