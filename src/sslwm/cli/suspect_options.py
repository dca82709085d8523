"""The options of every command that queries a suspect."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sslwm.errors import SslwmError
from sslwm.suspects.options import SuspectOptions

SuspectArgument = Annotated[
    str,
    typer.Argument(
        metavar="SUSPECT", help="A URL, a model directory or Hub id, an ONNX file, or module:function."
    ),
]


def add_suspect_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameter `options` with one typer option for each field of SuspectOptions."""
    option_parameters = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[
                field.type, typer.Option(metavar=field.metadata["metavar"], help=field.metadata["help"])
            ],
        )
        for field in dataclasses.fields(SuspectOptions)
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        try:
            options = SuspectOptions(
                **{option.name: arguments.pop(option.name) for option in option_parameters}
            )
        except SslwmError as error:
            raise typer.BadParameter(str(error)) from None
        command(options=options, **arguments)

    declared = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in declared if parameter.name != "options"] + option_parameters
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
