"""What all choices share. Defining a class with a `kind` is what makes that name known on its axis."""

import annotationlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny

from looplm.spec.costs import Count
from looplm.spec.importing import import_from_environment
from looplm.util.errors import LooplmError
lazy from looplm.model.layers import count_parameters

if TYPE_CHECKING:
    from looplm.spec.model import ModelSpec

MAX_LOOPS = 256
MAX_BLOCKS = 1024

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Loops = Annotated[int, Field(gt=0, le=MAX_LOOPS)]

_KNOWN: dict[str, dict[str, type[Choice]]] = {}  # axis -> kind -> class


def unused(value: object) -> bool:
    """For `exclude_if`. A setting that a design does not use stays out of its file, which older releases then open."""
    return not value


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Any:
        """A validated copy with some fields changed."""
        return type(self)(**(dict(self) | changes))


class Choice(Frozen):
    kind: str  # its name in a design and in a saved model

    axis: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if "kind" not in annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF):
            return
        field = cls.model_fields["kind"]
        known = _KNOWN.setdefault(cls.axis, {})
        for kind in get_args(field.annotation) or ([] if field.is_required() else [field.default]):
            if kind in known and not _is_same(known[kind], cls):
                owner = f"{known[kind].__module__}.{known[kind].__qualname__}"
                raise LooplmError(f"{cls.axis} '{kind}' is already {owner}; choose another kind")
            known[kind] = cls

    @classmethod
    def kinds(cls) -> list[str]:
        """Its own and its subclasses'."""
        return [kind for kind, choice in _KNOWN[cls.axis].items() if issubclass(choice, cls)]

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From a choice, a table with its `kind`, or the kind alone."""
        if isinstance(value, cls):
            if value.kind not in _KNOWN[cls.axis] or not _is_same(_KNOWN[cls.axis][value.kind], type(value)):
                raise LooplmError(f"{type(value).__name__} needs a kind of its own, or it would be saved as another")
            return _hashable(value)
        fields = {"kind": value} if isinstance(value, str) else value
        if not isinstance(fields, dict) or not isinstance(fields.get("kind"), str):
            raise LooplmError("it takes a name, or a table with a kind")
        return _hashable(cls._named(fields["kind"]).model_validate(fields))

    @classmethod
    def _named(cls, kind: str) -> Any:
        """The name is only looked up. A file that anyone may have written never says what to import."""
        known = _KNOWN[cls.axis]
        if kind not in known:
            import_from_environment()
        if kind not in known:
            supply = "if it is a part of your own, import its file first, or run `looplm --import FILE.py ...`"
            raise LooplmError(f"there is no {cls.axis} {kind!r:.60} among {', '.join(known)}; {supply}")
        return known[kind]

    def objections(self, spec: ModelSpec) -> Iterable[str]:
        """Why it has no meaning in that design, if so."""
        return ()


class Buildable(Choice):
    """A choice that has a module. `place` is the whole spec, or for a part of a block its `Site`."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if "build" in vars(cls) and "parameters" not in vars(cls):  # an inherited formula is for another module
            cls.parameters = Buildable.parameters  # type: ignore[method-assign]

    def build(self, place: Any, /) -> Any:
        raise LooplmError(f"{self.axis} '{self.kind}' needs a build method, which returns its module")

    def parameters(self, place: Any, /) -> Count:
        """Counted in the module, which holds no values yet. Our own choices give a formula, which needs no torch."""
        return count_parameters(self.build(place))


def one_of(axis: type[Choice]) -> BeforeValidator:
    return BeforeValidator(axis.parse)


WITH_OWN_FIELDS = SerializeAsAny()  # pydantic would write only the fields of the axis's base class


def _hashable[C: Choice](choice: C) -> C:
    try:
        hash(choice)
    except TypeError:
        raise LooplmError(f"the settings of '{choice.kind}' must be immutable: declare a tuple, not a list") from None
    return choice


def _is_same(known: type, other: type) -> bool:
    """A user's class may be defined again, as when a notebook runs a cell twice."""
    is_ours = known.__module__.startswith("looplm.")
    return known is other or (not is_ours and known.__qualname__ == other.__qualname__)
