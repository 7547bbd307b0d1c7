"""The one way to speak to a render that is under way."""

from mutoscope.request import parse_request


class Control:
    """The engine looks at it after every step. Use it between events or from another thread, for one render."""

    def __init__(self) -> None:
        self.stopped = False
        self.cancelled = False
        self.prompt: str | None = None

    def stop(self) -> None:
        """End the video where it stands. The render still gives its report."""
        self.stopped = True

    def cancel(self) -> None:
        """Give the video up. The render raises a RenderError whose code is `cancelled`."""
        self.cancelled = True

    def set_prompt(self, prompt: str) -> None:
        """From the next clip or block on, in place of the request's prompts."""
        self.prompt = parse_request({"prompt": prompt}).prompt
