"""The entry points by which PyTorch finds the backend `weftline`.

They may run in every `import torch`, so they stand outside the package `weftline`, which is not loaded until a program
makes a group.
"""

from typing import Any


def _create(options: Any, _backend_options: object) -> Any:
    from weftline.torch._group import ProcessGroupWeftline

    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    return ProcessGroupWeftline(options.store, options.group_rank, ranks, options.timeout)


def register() -> None:
    """Tells `torch.distributed` of the backend. A second call does no harm."""
    import torch.distributed

    torch.distributed.Backend.register_backend("weftline", _create, extended_api=True, devices=["cpu", "cuda"])


class _Plugins(dict[str, Any]):
    """PyTorch's table of plug-ins, whose `keys` leave this one out.

    Before 2.14, a group such as "cpu:gloo" gets no default backend if the table has any keys. Programs that do not use
    Weftline must not change because it is installed.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "WEFTLINE"}.keys()


def autoload() -> None:
    """Registers the backend with a PyTorch that would not look for it when it is named."""
    try:
        import torch.distributed

        backend: Any = torch.distributed.Backend if torch.distributed.is_available() else None
        if backend is not None and not hasattr(backend, "_ensure_backend_registered"):
            register()
            backend._plugins = _Plugins(backend._plugins)
    # An exception here would end `import torch`, also in programs that do not use Weftline.
    except Exception:
        import logging

        logging.getLogger("weftline").warning("PyTorch has refused the backend 'weftline'", exc_info=True)
