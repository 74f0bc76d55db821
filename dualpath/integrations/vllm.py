"""dualpath as vLLM's `CUSTOM` attention backend. Importing this module changes nothing."""

import warnings

__all__ = ["register"]

_BACKEND = "dualpath.integrations._vllm.backends.ForThisModel"


def register() -> None:
    """Makes `--attention-backend CUSTOM` choose dualpath, unless something else has that name.

    vLLM calls this in each of its processes, since it is a plugin entry point. Calling it again
    does no harm.
    """
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, _BACKEND)
    elif custom.get_path() != _BACKEND:
        warnings.warn(
            f"vLLM's CUSTOM attention backend is already {custom.get_path()}, so dualpath is not "
            "registered; choose between the plugins with VLLM_PLUGINS",
            stacklevel=2,
        )
