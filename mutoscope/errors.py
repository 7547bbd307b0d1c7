"""Errors whose message is written for the user, and needs no traceback."""


class RequestError(ValueError):
    """Bad input. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param


class ModelError(RuntimeError):
    """A checkpoint that is missing, gated, incomplete or not Wan."""


class RenderError(RuntimeError):
    """A render that failed. `code` is stable, for programs."""

    def __init__(self, message: str, code: str = "render_failed") -> None:
        super().__init__(message)
        self.code = code
