"""Check arguments against their annotations, with pydantic. A string in an `Annotated` says what the type accepts."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from interp.errors import NormscopeError

P = ParamSpec("P")
T = TypeVar("T")

#: NumPy's and torch's scalars become Python's, which JSON can hold.
SCALAR = BeforeValidator(lambda value: value.item() if getattr(value, "ndim", None) == 0 else value)
Count = Annotated[int, Field(strict=True, ge=1), SCALAR, "a whole number of at least 1"]
Whole = Annotated[int, Field(strict=True, ge=0), SCALAR, "a whole number of at least 0"]
AtLeastTwo = Annotated[int, Field(strict=True, ge=2), SCALAR, "a whole number of at least 2"]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False), SCALAR, "a positive number"]
NonNegative = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False), SCALAR, "a number of at least 0"]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1), SCALAR, "a number from 0 to 1"]


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


if TYPE_CHECKING:
    #: One value or several. Validation makes a list of them.
    Several: TypeAlias = T | Iterable[T]
    AnyNumberOf: TypeAlias = T | Iterable[T]
else:
    Several = Annotated[list[T], Field(min_length=1), BeforeValidator(as_list)]
    AnyNumberOf = Annotated[list[T], BeforeValidator(as_list)]


def parts_of(annotation: Any) -> Iterator[Any]:
    """An annotation and everything inside it, outermost first."""
    yield annotation
    for part in () if get_origin(annotation) is Literal else get_args(annotation):
        yield from parts_of(part)


@cache
def _adapter(annotation: Any) -> TypeAdapter | None:
    """None for a type that says nothing to check, such as `Any`, or a class whose user gives a better message."""
    if annotation is bool:  # pydantic would take "yes" and 1.
        return TypeAdapter(Annotated[bool, Field(strict=True), SCALAR])
    if any(part is bool or get_origin(part) in (Annotated, Literal) for part in parts_of(annotation)):
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    return None


def checked(name: str, annotation: Any, value: Any) -> Any:
    """The value in its canonical form, or a `NormscopeError` that names the argument."""
    try:
        return adapter.validate_python(value) if (adapter := _adapter(annotation)) else value
    except ValidationError as error:
        problems, parts = error.errors(), list(parts_of(annotation))
    for cause in (problem.get("ctx", {}).get("error") for problem in problems):
        if isinstance(cause, NormscopeError):
            raise cause
    meanings = [part.__metadata__[-1] for part in parts if get_origin(part) is Annotated]
    meaning = next((text for text in meanings if isinstance(text, str)), "True or False" * (bool in parts))
    choices = [repr(choice) for part in parts if get_origin(part) is Literal for choice in get_args(part)]
    if problems[0]["type"] == "too_short" and not problems[0]["loc"]:
        raise NormscopeError(f"{name} is empty. Give at least one.")
    if choices and not meaning:
        raise NormscopeError(f"Unknown {name} {problems[0]['input']!r:.80}. Choose from: {', '.join(choices)}.")
    raise NormscopeError(f"{name} must be {meaning}, not {value!r:.80}.")


def validated(function: Callable[P, T]) -> Callable[P, T]:
    """Check a function's arguments on each call."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        bound = signature.bind(*arguments, **keywords)
        for name, value in bound.arguments.items():
            bound.arguments[name] = checked(name, signature.parameters[name].annotation, value)
        return function(*bound.args, **bound.kwargs)

    return call
