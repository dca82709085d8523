"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

KeyOption = Annotated[Path, typer.Option("--key", metavar="FILE", help="The key made by `sslwm keygen`.")]
CaseArgument = Annotated[
    Path, typer.Argument(metavar="CASE", help="A case's directory, or its exported zip.")
]
SamplesOption = Annotated[
    Path,
    typer.Option(metavar="PATH", help="Inputs of the suspect's domain: a directory, table or text file."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ColumnOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The table column that holds the inputs.")
]
PairColumnOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column of second texts, for a sentence-pair task.")
]
EncodingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The encoding of text files, if it is not UTF-8.")
]
ArchitectureOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A checkpoint's timm architecture, such as resnet50.")
]
PrefixOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which network to use, in a checkpoint with several.")
]
TrustRemoteCodeOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]
BatchSizeOption = Annotated[int, typer.Option(help="Inputs per forward pass. Lower it if memory runs out.")]
