"""2DSD's checkpoints share a cache between loops. They keep their family's model type, and add only these keys."""

from looplm.checkpoint.config import Config
from looplm.spec import ModelSpec
from looplm.spec.axes.kv import PerLoopKv, SharedLastWindowKv

_POLICY = "loopedtf_kv_policy"
_WINDOW = "loopedtf_kv_window"
_LAYERS = "loopedtf_kv_share_layers"
_FAMILIES = ("ouro", "nanbeige", "dory")


def with_kv_policy(spec: ModelSpec, config: Config) -> ModelSpec:
    policy = config.get(_POLICY, str, "full")
    config.ignore([_WINDOW, _LAYERS, "loopedtf_kd_policy"])  # the last only records how it was trained
    config.off(*config.unread("loopedtf_kv_"))
    if policy == "full":
        return spec
    if policy != "shared_last":
        raise config.refusal(_POLICY, "full and shared_last are")
    family = config.peek("model_type")
    if family not in _FAMILIES or not isinstance(spec.kv, PerLoopKv):
        raise config.refusal(_POLICY, f"it is for {', '.join(_FAMILIES)}, with a cache for each loop")
    layers = config.get(_LAYERS, str, "all")
    if layers != "all" and (family, layers) != ("dory", "full_attention"):
        raise config.refusal(_LAYERS, "all is, and for dory full_attention")
    rule = SharedLastWindowKv(
        window=config.size(_WINDOW),
        except_first_visit=family != "dory",  # whose first block comes before the loop
        except_windows=layers == "full_attention",
    )
    return spec.replace(kv=rule)
