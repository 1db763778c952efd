"""How much Kiln says. It writes to Python's logger "torch_kiln", and gives its warnings through `warnings`."""

import contextlib
import logging
from collections.abc import Iterator
from warnings import catch_warnings, filterwarnings

GRAPHS = logging.DEBUG - 5
LOGGER = logging.getLogger("torch_kiln")


def set_level(level: int | str, logger: logging.Logger | None = None) -> None:
    """Sets the level of Kiln's logger, or of another."""
    logger = logger or LOGGER
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


@contextlib.contextmanager
def _level(level: int | str) -> Iterator[None]:
    before, handlers = LOGGER.level, list(LOGGER.handlers)
    set_level(level)
    try:
        with catch_warnings() if LOGGER.level > logging.WARNING else contextlib.nullcontext():
            if LOGGER.level > logging.WARNING:
                filterwarnings("ignore", module=r"torch_kiln\b")
            yield
    finally:
        LOGGER.setLevel(before)
        LOGGER.handlers[:] = handlers


def internal_errors() -> contextlib.AbstractContextManager[None]:
    """Says nothing. Errors are exceptions."""
    return _level(logging.CRITICAL)


def errors() -> contextlib.AbstractContextManager[None]:
    """Says nothing. Errors are exceptions."""
    return _level(logging.ERROR)


def warnings() -> contextlib.AbstractContextManager[None]:
    """Gives warnings alone, which is the default."""
    return _level(logging.WARNING)


def info() -> contextlib.AbstractContextManager[None]:
    """Also says how long each compile took."""
    return _level(logging.INFO)


def debug() -> contextlib.AbstractContextManager[None]:
    """Also reports what runs in engines, and what stays in PyTorch and why."""
    return _level(logging.DEBUG)


def graphs() -> contextlib.AbstractContextManager[None]:
    """Also prints the lowered graph and each engine's network."""
    return _level(GRAPHS)
