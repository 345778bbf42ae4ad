"""A frozen model whose predictions a run learns: `--teacher MODEL`."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.checkpoint.model import Model, materialize
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.source import ModelSource
from looplm.ops.devices import explaining_memory
from looplm.plan import training_flops
from looplm.spec import ModelSpec
from looplm.text import Tokenizer
from looplm.train.methods import Segments
from looplm.train.record import weights_digest
from looplm.train.settings import StageSettings
from looplm.train.soft_targets import Lesson
from looplm.train.unroll import Unrolled
from looplm.util.errors import LooplmError, LooplmWarning

_NEVER = -1e4  # the logit of a spare id that the student has and the teacher lacks


@dataclass(frozen=True)
class Teacher:
    model: Model
    share: float  # of the loss; the data's own tokens have the rest
    temperature: float = 1
    name: str = ""  # as the user gave it
    digest: str = ""  # of its weights

    def token_flops(self, context: int) -> int:
        """Of its forward pass, which is a third of a training step's."""
        return training_flops(self.model.spec, context, reads=1) // 3

    @torch.no_grad()
    def lesson(self, run: Unrolled, first_row: int, places: tuple[Tensor, ...], vocab_size: int) -> Lesson:
        """From a run of its model, for the tokens at `places`. Their logits are made only as they are needed."""
        hidden = deque(run.start(0, first_row), maxlen=1).pop().hidden[places]

        def logits(tokens: slice) -> Tensor:
            # Models of one family pad their vocabulary to different sizes.
            own = run.head(hidden[tokens])[:, :vocab_size]
            missing = vocab_size - own.shape[1]
            return F.pad(own, (0, missing), value=_NEVER) if missing else own

        return Lesson(logits, self.share, self.temperature)


class Teachers:
    """Those of a run's stages. Each is checked against the student, and loaded once."""

    def __init__(
        self, student: ModelSpec, companions: Mapping[str, bytes], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._student = student
        self._companions = companions
        self._device = device
        self._dtype = dtype
        self._loaded: dict[str, tuple[Model, str]] = {}

    def of(self, stage: StageSettings) -> Teacher | None:
        """`stage` has its defaults filled in."""
        name = stage.teacher
        if name is None:
            return None
        assert stage.objective and stage.context
        if self._student.in_place:
            raise LooplmError("a teacher gives next tokens, and this model answers in place")
        if isinstance(stage.objective, Segments):
            raise LooplmError("objective 'segments' cannot learn from a teacher")
        if not stage.objective.trains_network:  # as when `--teacher` is given to all stages of Ouro's recipe
            warnings.warn(f"objective '{stage.objective.kind}' makes no use of the teacher", LooplmWarning, 2)
            return None
        with blaming_teacher(name):
            if name not in self._loaded:
                self._loaded[name] = self._load(name)
            model, digest = self._loaded[name]
            if stage.context > model.spec.context:
                raise LooplmError(f"its context is {model.spec.context}, and the run's is {stage.context}")
        return Teacher(model, stage.teacher_weight, stage.teacher_temperature, name, digest)

    def _load(self, name: str) -> tuple[Model, str]:
        source = open_source(name)
        if source.spec.in_place:
            raise LooplmError("it answers in place, and has no next token to teach")
        _check_vocabulary(source, Tokenizer.from_files(self._companions))
        model = materialize(source)
        digest = weights_digest(model)  # as stored, so that a run resumes in any precision
        with explaining_memory("it does not fit, so try a smaller one, or --dtype bfloat16"):
            model.assign(lambda part: model.get_parameter(part).detach().to(self._device, self._dtype))
            model.to(self._device)
        return model.requires_grad_(False), digest


@contextmanager
def blaming_teacher(name: str) -> Iterator[None]:
    try:
        yield
    except LooplmError as error:
        raise LooplmError(f"the teacher {name} cannot be used: {error}") from None


def _check_vocabulary(teacher: ModelSource, student: Tokenizer | None) -> None:
    """The teacher reads the student's ids, so each must stand for the same text in both."""
    assert student  # a run has one by now
    wanted = student.backend.get_vocab()
    if teacher.tokenizer:
        own = teacher.tokenizer.backend.get_vocab()
        differing = {index: token for token, index in wanted.items() if own.get(token) != index}
        # Relatives, such as a base model and its chat model, give the spare ids special tokens of their own.
        if differing.keys() - student.backend.get_added_tokens_decoder().keys():
            count = f"{len(differing):,} of the student's {len(wanted):,} tokens"
            raise LooplmError(f"it has another vocabulary: {count} are missing from it, or have other ids")
        if differing:
            example = differing[min(differing)]
            message = f"the teacher does not know {len(differing)} of the student's special tokens, such as {example!r}"
            warnings.warn(message, LooplmWarning, 2)
    needed = 1 + max(wanted.values())
    if teacher.spec.vocab_size < needed:
        sizes = f"{teacher.spec.vocab_size:,} tokens, and the student has {needed:,}"
        raise LooplmError(f"it has another vocabulary: {sizes}")
    if not teacher.tokenizer:
        warnings.warn("the teacher has no tokenizer, so its ids are taken to be the student's", LooplmWarning, 2)
