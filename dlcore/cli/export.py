"""Write a saved model as ONNX, with a free batch dimension."""

import argparse

import dlcore as dl
from dlcore.cli.arguments import add_input_shape, add_run, opened_run, path
from dlcore.cli.outcome import CommandResult
from dlcore.storage.outputs import expect_replaceable, marked
from dlcore.text import printable

_OWN_EXPORT = marked("model that dlcore exported", b"\x12\x06dlcore")  # ONNX's field `producer_name`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--onnx", type=path, required=True, metavar="FILE", help="the file to write")
    add_input_shape(parser)
    parser.set_defaults(device="numpy")  # Nothing is computed.


def run(arguments: argparse.Namespace) -> CommandResult:
    expect_replaceable(arguments.onnx, _OWN_EXPORT)
    with opened_run(arguments) as saved:
        shape = arguments.input_shape or saved.input_shape()
        dl.export_onnx(saved.model, arguments.onnx, shape)
    text = f"wrote {printable(arguments.onnx)}, for inputs of shape (N, {', '.join(map(str, shape))})"
    return CommandResult({"onnx": str(arguments.onnx), "input_shape": shape}, text)
