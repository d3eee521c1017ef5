"""What a worker and its child process send each other: a header in JSON, and then a module."""

from dataclasses import dataclass, field

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    input_shapes: tuple[Shape, ...]
    input_dtypes: tuple[int, ...]  # as TensorFlow numbers them
    output_dtypes: tuple[int, ...]
    platform_index: int | None
    checks_shapes: bool


@dataclass(frozen=True)
class Answer:
    output_shapes: list[Shape] = field(default_factory=list)
    needs_lapack: bool = False
    error_code: str = ""  # the name of a status code, if the module was refused
    error_message: str = ""
