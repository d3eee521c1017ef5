"""FunctionDefs written by hand, in few words."""

import pytest
from google.protobuf import text_format

import fnmesh
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'


def node(name, op, *inputs, attrs=FLOAT, device=""):
    listed = " ".join(f'input: "{text}"' for text in inputs)
    return f'node_def {{ name: "{name}" op: "{op}" {listed} device: "{device}" {attrs} }}'


def function(name, *nodes, result, args=("x",), extra=""):
    """From float32 arguments to one float32 result."""
    inputs = " ".join(f'input_arg {{ name: "{arg}" type: DT_FLOAT }}' for arg in args)
    text = f"""signature {{ {inputs} output_arg {{ name: "out" type: DT_FLOAT }} }}
        {" ".join(nodes)} ret {{ key: "out" value: "{result}" }} {extra}"""
    definition = text_format.Parse(text, FunctionDef())
    definition.signature.name = name
    return definition


def unary(name, op="Neg", **options):
    return function(name, node("n", op, "x", **options), result="n:y:0")


def caller(name, callee):
    return function(name, node("call", callee, "x", attrs=""), result="call:out:0")


def library(*functions):
    return FunctionDefLibrary(function=functions)


def fails(code, match=None):
    return pytest.raises(fnmesh.Error, match=match, check=lambda error: error.code.name == code)
