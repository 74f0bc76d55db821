"""Refuses by name what vLLM asks for and its own checks of a backend don't cover."""

from dualpath.errors import UnsupportedError


def refuse_unless_unset(**given: object) -> None:
    if names := [name for name, value in given.items() if value is not None and value is not False]:
        raise UnsupportedError(
            f"dualpath's vLLM backend does not implement {', '.join(names)}; choose another "
            "attention backend"
        )


def refuse_other_values(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UnsupportedError(
            f"{name} is {value!r}; here dualpath's vLLM backend takes only {', '.join(choices)}"
        )
