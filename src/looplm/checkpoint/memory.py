"""A model in memory, as a source.

A saved model, the engine, a conversion and an export are all made from the spec and the parameters alone. Anything else
that was done to the modules would be lost in silence, so such a model is refused.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from looplm.checkpoint.source import ModelSource
from looplm.model.rope import Rotary
from looplm.spec.axes import Mixer, Mlp
from looplm.util.errors import LooplmError
lazy from looplm.checkpoint.model import Model

_SETTING_TYPES = (bool, int, float, str, Mixer, Mlp)


def memory_source(model: nn.Module) -> ModelSource:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper computes the same
    require_unaltered(model)
    assert isinstance(model, Model)
    parameters = dict(model.named_parameters())

    def read(name: str) -> Tensor:
        return parameters[name].detach().to("cpu", copy=True)

    return ModelSource(model.spec, read, model.embedding.dtype, dict(model.companions))


def require_unaltered(model: nn.Module) -> None:
    if not isinstance(model, Model):
        given = type(model).__name__
        raise LooplmError(f"a {given} is not a looplm model; if it wraps one, merge its changes in and give that")
    alteration = next(_alterations(model), None)
    if alteration:
        raise LooplmError(
            f"{alteration}, which the model's spec does not describe, so it would be lost; "
            "undo that, merge it into the weights, or make it a part of the design"
        )


def _alterations(model: Model) -> Iterator[str]:
    blank = Model(model.spec)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, expected in blank.named_modules(remove_duplicate=False):
        if name not in modules:
            yield f"module {name} has been removed"
        elif name and type(modules[name]) is not type(expected):
            yield f"module {name} is a {type(modules[name]).__name__} in place of a {type(expected).__name__}"
        else:
            yield from _module_alterations(f"module {name}" if name else "the model", modules[name], expected)

    parameters = dict(model.named_parameters())
    for name, declared in blank.named_parameters():
        parameter = parameters.pop(name, None)
        if parameter is None:
            yield f"parameter {name} has been removed, or tied to another"
        elif parameter.shape != declared.shape:
            yield f"parameter {name} has shape {list(parameter.shape)} in place of {list(declared.shape)}"
        elif parameter.is_meta:
            raise LooplmError(f"parameter {name} has no values; make the model with looplm.build or looplm.load")
    for name in parameters:
        yield f"parameter {name} has been added, or untied"

    buffers = dict(model.named_buffers())
    for name, made in blank.named_buffers():
        if name not in buffers or not buffers[name].equal(made.to(buffers[name])):
            yield f"buffer {name} has been changed"


def _module_alterations(what: str, module: nn.Module, expected: nn.Module) -> Iterator[str]:
    if module._forward_hooks or module._forward_pre_hooks:
        yield f"{what} has a forward hook"
    for name in module._modules.keys() - expected._modules.keys():
        yield f"{what} has been given a module {name}"
    for name, value in vars(expected).items():
        is_setting = isinstance(value, _SETTING_TYPES) and name != "training" and not name.startswith("_")
        actual = getattr(module, name, None)
        if is_setting and actual != value:
            yield f"{what} has {name} = {actual!r:.200} in place of {value!r:.200}"
        if isinstance(value, Rotary) and actual != value:
            yield f"{what} has another RoPE"
        if isinstance(value, Tensor) and not (isinstance(actual, Tensor) and actual.equal(value.to(actual))):
            yield f"{what} has a tensor {name} that is not a parameter"
    # A method can be replaced on the module itself, or by a subclass of the model.
    for owner in (module, *type(module).__mro__[: type(module).__mro__.index(type(expected))]):
        for name in vars(owner):
            is_ours = name == "forward" or not hasattr(nn.Module, name)
            if is_ours and name != "save" and callable(getattr(type(expected), name, None)):
                yield f"{what} has its own {name} method"
